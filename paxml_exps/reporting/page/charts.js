// Draws the charts as SVG. Users' text only ever becomes `textContent`.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RUNS = DATA.runs;
const HEIGHT = 270;
const BOX = { left: 52, right: 14, top: 10, bottom: HEIGHT - 40 };
const BLOWN_UP = 1.5; // A loss has blown up at this many times the usual first loss.

// This is what the reader has chosen. `zoom` is a range of the shared axis.
const view = { x: DATA.x, log: DATA.is_log, smooth: true, whole: false, zoom: null, picked: [] };

const TRUNKS = new Set(RUNS.map(({ parent }) => parent)); // These are the runs that have branches.
const isProminent = (run) =>
  RUNS[run].colour !== null || TRUNKS.has(run) || view.picked.includes(run);

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function pathThrough(points) {
  const pair = ([x, y]) => `${x.toFixed(1)},${clamp(y, -1e5, 1e5).toFixed(1)}`;
  return points.length ? `M${points.map(pair).join("L")}` : "";
}

function addMark(parent, shape, x, y, classes = "") {
  const transform = `translate(${x.toFixed(1)},${y.toFixed(1)})`;
  return add(parent, "use", { href: `#${shape}`, transform, class: `mark ${shape} ${classes}` });
}

// Empties the figure, and draws its grid and labels. It returns the layer for the runs.
function drawFrame(figure, width, x, y) {
  const svg = figure.querySelector("svg");
  const right = width - BOX.right;
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${HEIGHT}`);
  for (const tick of x.axis.ticks(Math.max(3, Math.floor(width / 95)))) {
    const at = x.axis.pixel(tick);
    add(svg, "path", { class: "grid", d: `M${at},${BOX.top}V${BOX.bottom}` });
    add(svg, "text", { x: at, y: BOX.bottom + 16, "text-anchor": "middle" }, x.write(tick));
  }
  for (const tick of y.axis.ticks(5)) {
    const at = y.axis.pixel(tick);
    add(svg, "path", { class: "grid", d: `M${BOX.left},${at}H${right}` });
    add(svg, "text", { x: BOX.left - 6, y: at + 4, "text-anchor": "end" }, y.write(tick));
  }
  add(svg, "path", { class: "frame", d: `M${BOX.left},${BOX.top}V${BOX.bottom}H${right}` });
  add(svg, "text", { x: (BOX.left + right) / 2, y: HEIGHT - 6, "text-anchor": "middle" }, x.label);
  const id = `clip-${figure.id}`;
  const area = { x: BOX.left, y: BOX.top - 7, width: width - BOX.left, height: BOX.bottom };
  add(add(svg, "clipPath", { id }), "rect", area);
  return add(svg, "g", { class: "runs", "clip-path": `url(#${id})` });
}

// Orders things so that the best runs, and above them the picked ones, are drawn on top.
function backToFront(things) {
  const height = ({ run }) => 2 * view.picked.includes(run) + isProminent(run) - run / RUNS.length;
  return [...things].sort((a, b) => height(a) - height(b));
}

// Returns where a step of a run lies on the shared axis.
function placeOf(run, step) {
  if (view.x === "steps") return step;
  const { parent, first_step: fork, scales } = RUNS[run];
  if (step < fork && parent !== null && hasPlace(parent)) return placeOf(parent, step);
  const scale = scales[view.x];
  return interpolate(scale.steps, scale.values, step);
}

const hasPlace = (run) => view.x === "steps" || view.x in RUNS[run].scales;

// Describes the axis that all curves share. A short run's hours are shown in a smaller unit.
function sharedAxis() {
  const lines = DATA.curves.flatMap((chart) => chart.lines).filter((line) => hasPlace(line.run));
  const ends = lines.flatMap(({ run, steps }) =>
    [steps[0], steps[1] ?? steps[0], steps.at(-1)].map((step) => placeOf(run, step)),
  );
  const shown = view.log ? ends.filter((end) => end > 0) : ends;
  const range = view.zoom ?? (shown.length ? [least(shown), most(shown)] : [1, 10]);
  if (view.x === "hours") {
    const longest = most(ends);
    const [unit, name] =
      longest >= 1 ? [1, "hours"] : longest >= 1 / 30 ? [60, "minutes"] : [3600, "seconds"];
    return { range, unit, name, label: `Time spent training, in ${name}`, write: plainNumber };
  }
  const [name, label, write] = {
    steps: ["steps", "Step", shortCount],
    tokens: ["tokens", "Tokens", shortCount],
    flops: ["FLOPs", "FLOPs", plainNumber],
  }[view.x];
  return { range, unit: 1, name, label, write };
}

function valuesOf(chart, line) {
  if (!(view.smooth && chart.is_noisy)) return line.values;
  const reach = most(chart.lines.map(({ steps }) => steps.at(-1))) / 50;
  return (line.smooth ??= smoothed(line.steps, line.values, reach));
}

// Returns the points of a line. A branch's begin at the place where it leaves its parent's line.
function traceOf(chart, line) {
  const { run } = line;
  let [steps, values] = [line.steps, valuesOf(chart, line)];
  const { parent, first_step: fork } = RUNS[run];
  const trunk = chart.lines.find((each) => each.run === parent && hasPlace(parent));
  const before = trunk && fork < steps[0] && traceOf(chart, trunk);
  const isJoined = Boolean(before) && before.steps[0] <= fork;
  if (isJoined) {
    steps = [Math.min(fork, before.steps.at(-1)), ...steps];
    values = [interpolate(before.steps, before.values, fork), ...values];
  }
  return { run, line, steps, values, skip: Number(isJoined) };
}

// Leaves out the runs that diverged, unless nothing else is left.
function soundAmong(traces) {
  const sound = traces.filter(({ run }) => !RUNS[run].has_diverged || view.picked.includes(run));
  return sound.length ? sound : traces;
}

// Chooses the range of a loss, so that the leaders' differences at the end can be seen. It leaves
// out the first steep fall and whatever blew up. With runs picked, it goes by those alone.
function rangeOfLoss(all) {
  const picked = all.filter(({ run }) => view.picked.includes(run));
  const traces = soundAmong(picked.length ? picked : all);
  const prominent = traces.filter(({ run }) => isProminent(run));
  const leaders = (prominent.length ? prominent : traces).map(({ seen }) => seen);
  const ceiling = BLOWN_UP * most(all.map(({ line }) => line.values[0]));
  const low = least(traces.flatMap(({ seen }) => seen));
  const highest = (values) => most([low, ...values.filter((value) => value <= ceiling)]);
  const whole = highest(leaders.flat());
  if (view.zoom) return [low, whole];
  const settled = leaders.map((seen) => seen[seen.length < 8 ? 0 : Math.ceil(seen.length / 8)]);
  const usualEnd = quantile(traces.map(({ seen }) => seen.at(-1)), 0.5);
  const high = highest([most(settled), usualEnd, ...leaders.map((seen) => seen.at(-1))]);
  return [low, whole - low < 2 * (high - low) ? Math.max(whole, high) : high];
}

function verticalAxis(chart, traces) {
  const values = view.whole
    ? traces.flatMap(({ seen, extremes }) => [...seen, ...extremes])
    : soundAmong(traces).flatMap(({ seen }) => seen);
  const isFocused = chart.y === "loss" && !view.whole;
  let [low, high] = isFocused ? rangeOfLoss(traces) : [least(values), most(values)];
  let isLog = low > 0 && (chart.y === "factors" || (chart.y === "loss" && high > 20 * low));
  const margins = chart.is_noisy && !view.whole ? [0.12, 0.12] : [0.05, 0.07];
  if (chart.y === "from zero") {
    const peaks = traces.map(({ seen }) => most(seen)).filter((peak) => peak > 0);
    isLog = peaks.length > 0 && most(peaks) >= 8 * least(peaks);
    const lowest = least(values.filter((value) => value > 0));
    [low, high] = isLog ? [Math.max(lowest, least(peaks) / 15), most(peaks)] : [0, high];
    if (!isLog) margins[0] = 0;
  }
  const axis = makeAxis([low, high], [BOX.bottom, BOX.top], { isLog, margins });
  const pixel = (value) => (isLog && value <= 0 ? 1e4 : axis.pixel(value));
  return { axis: { ...axis, pixel }, write: high >= 1e4 && high < 1e15 ? shortCount : plainNumber };
}

// Draws one run's line, with its spread, its dots and its events.
function drawTrace(layer, chart, trace, { toPixel, y, describe }) {
  const { run, line, steps, values, skip } = trace;
  const group = add(layer, "g", { "data-run": run });
  const at = (step, value) => [toPixel(run, step), y.axis.pixel(value)];
  const through = (xs, ys) => xs.map((x, i) => at(x, ys[i])).filter(([x]) => Number.isFinite(x));
  const points = through(steps, values);
  if (chart.is_noisy || line.lows) {
    const [highs, lows] = [line.highs, line.lows].map((ys) => through(line.steps, ys ?? line.values));
    add(group, "path", { class: "spread", d: pathThrough([...highs, ...lows.reverse()]) });
  }
  add(group, "path", { class: "line", d: pathThrough(points) });
  const targets = [];
  line.steps.forEach((step, index) => {
    const value = values[index + skip];
    const point = at(step, value);
    if (!Number.isFinite(point[0])) return;
    const isPartial = line.partial.includes(step);
    const fill = isPartial ? "hollow" : "";
    if (points.length === 1) addMark(group, "result", ...point, fill);
    else if (isProminent(run) && (isPartial || (chart.has_dots && steps.length <= 40))) {
      addMark(group, "dot", ...point, fill);
    }
    const note = isPartial ? ", on part of the set" : "";
    const kind = values[index + skip] !== line.values[index] ? "smoothed" : line.lows ? "mean" : "";
    const figure = () => `${plainNumber(value, 5)}${kind && ` (${kind})`}${note}`;
    targets.push({ run, point, text: () => [figure(), describe(run, step)] });
  });
  const events = RUNS[run].events.filter(({ kind }) => chart.events.includes(kind));
  for (const { kind, step, text } of events) {
    const [x, height] = at(step, interpolate(steps, values, step));
    if (!Number.isFinite(x) || (kind === "branch" && !skip && !chart.is_noisy)) continue;
    const point = [x, clamp(height, BOX.top, BOX.bottom)];
    addMark(group, kind, ...point, ["restart", "skip"].includes(kind) ? "event minor" : "event");
    targets.push({ run, point, isEvent: true, text: () => [text, describe(run, step)] });
  }
  const end = points.at(-1);
  if (end && end[1] < 0 && !RUNS[run].has_diverged) addMark(group, "above", end[0], BOX.top);
  return { run, points, targets };
}

// Draws a chart of curves, and returns what the pointer can find in it.
function drawCurves(figure, chart, width, shared) {
  const { range, unit } = shared;
  const margins = view.zoom ? [0, 0] : [0.015, 0.02];
  const options = { isLog: view.log, isWhole: view.x === "steps", margins };
  const axis = makeAxis(range.map((end) => end * unit), [BOX.left, width - BOX.right], options);
  const toPixel = (run, step) => axis.pixel(placeOf(run, step) * unit);
  const traces = chart.lines.filter(({ run }) => hasPlace(run)).map((line) => traceOf(chart, line));
  for (const trace of traces) {
    const { run, line, steps, values } = trace;
    const places = steps.map((step) => placeOf(run, step));
    const isSeen = (place) => range[0] <= place && place <= range[1];
    const edges = range.filter((edge) => places[0] < edge && edge < places.at(-1));
    const atEdge = (edge) => (edges.includes(edge) ? [interpolate(places, values, edge)] : []);
    const inside = values.filter((_, index) => isSeen(places[index]));
    trace.seen = [...atEdge(range[0]), ...inside, ...atEdge(range[1])];
    trace.extremes = [line.lows ?? [], line.highs ?? line.values].flatMap((ys) =>
      ys.filter((_, index) => isSeen(places[index + trace.skip])),
    );
  }
  const visible = traces.filter(({ seen }) => seen.length);
  const empty = { axis: { ticks: () => [] } };
  const y = visible.length ? verticalAxis(chart, visible) : empty;
  const layer = drawFrame(figure, width, { ...shared, axis }, y);
  if (!visible.length) {
    const middle = { x: width / 2, y: HEIGHT / 2 - 15, "text-anchor": "middle" };
    add(layer, "text", middle, "No run has figures here.");
  }
  const describe = (run, step) => {
    const place = `, after ${shared.write(placeOf(run, step) * unit, 3)} ${shared.name}`;
    return `Step ${Math.round(step).toLocaleString("en-US")}${view.x === "steps" ? "" : place}`;
  };
  const tools = { toPixel, y, describe };
  const shapes = backToFront(visible).map((trace) => drawTrace(layer, chart, trace, tools));
  return { shapes, valueAt: (pixel) => axis.value(pixel) / unit };
}

function horizontalAxis({ points, labels, fit, is_log: isLog, x_label: label }, width) {
  const pixels = [BOX.left, width - BOX.right];
  if (labels) {
    const axis = makeAxis([-0.5, labels.length - 0.5], pixels, { margins: [0, 0] });
    const stride = Math.ceil((labels.length * 60) / width);
    const room = Math.floor(((width - BOX.left) * stride) / labels.length / 7);
    const cut = (text) => (text.length > room ? `…${text.slice(1 - room)}` : text);
    const ticks = () => labels.map((_, index) => index).filter((index) => index % stride === 0);
    return { axis: { ...axis, ticks }, label, write: (index) => cut(labels[index]) };
  }
  const xs = [...points.map(({ x }) => x), ...(fit?.xs ?? [])];
  const options = { isLog, isWhole: xs.every(Number.isInteger), margins: [0.07, 0.07] };
  return { axis: makeAxis([least(xs), most(xs)], pixels, options), label, write: plainNumber };
}

// Draws a mark for each run's result. Those that lie far above the others stand at the top edge.
function drawScatter(figure, chart, width) {
  const { points, fit } = chart;
  const losses = points.map(({ y }) => y).filter((y) => y !== null);
  const near = view.whole || fit ? losses : losses.filter((y) => y <= BLOWN_UP * quantile(losses, 0.5));
  const ys = [...near, ...(fit ? [fit.low, fit.high] : [])];
  const range = ys.length ? [least(ys), most(ys)] : [0, 1];
  const options = { isLog: range[0] > 0 && range[1] > 20 * range[0], margins: [0.08, 0.14] };
  const y = { axis: makeAxis(range, [BOX.bottom, BOX.top], options), write: plainNumber };
  const x = horizontalAxis(chart, width);
  const layer = drawFrame(figure, width, x, y);
  if (fit) {
    const line = fit.xs.map((flops, index) => [x.axis.pixel(flops), y.axis.pixel(fit.ys[index])]);
    const [end, low, high] = [line.at(-1), y.axis.pixel(fit.low), y.axis.pixel(fit.high)];
    add(layer, "path", { class: "fit", d: pathThrough(line) });
    add(layer, "path", { class: "interval", d: `M${end[0] - 5},${low}h10m-5,0V${high}m-5,0h10` });
    addMark(layer, "forecast", ...end);
  }
  const shapes = backToFront(points).map(({ run, x: value, y: loss, is_best, is_cut_short }) => {
    const isAbove = loss === null || loss > range[1];
    const point = [x.axis.pixel(value), isAbove ? BOX.top : y.axis.pixel(loss)];
    const shape = loss === null ? "divergence" : isAbove ? "above" : is_best ? "best" : "result";
    addMark(add(layer, "g", { "data-run": run }), shape, ...point, is_cut_short ? "hollow" : "");
    const said = [loss === null ? "It diverged." : plainNumber(loss, 5)];
    return { run, points: [point], targets: [{ run, point, text: () => said }] };
  });
  return { shapes };
}
