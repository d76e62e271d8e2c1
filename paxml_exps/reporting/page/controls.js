// Connects the switches, the tables and the pointer to the charts.

const REACH = 24; // The pointer finds a line within this many pixels.
const all = (selector) => [...document.querySelectorAll(selector)];
const tip = document.getElementById("tip");
const switches = document.getElementById("switches").elements;
const drawn = new Map(); // It holds, for each figure, what the pointer can find there.
let hovered = null;

function lineageOf(run) {
  return run === null ? [] : [run, ...lineageOf(RUNS[run].parent)];
}

// Gives each run its colour, and dims the others while some are singled out.
function paint() {
  const chosen = hovered === null ? view.picked : [...view.picked, hovered];
  const lit = chosen.flatMap(lineageOf);
  const muted = chosen.filter((run) => RUNS[run].colour === null);
  const spare = (run) => DATA.spare_colours[muted.indexOf(run) % DATA.spare_colours.length];
  for (const element of all("[data-run]")) {
    const run = Number(element.dataset.run);
    const colour = RUNS[run].colour ?? spare(run);
    element.style.setProperty("--run", `var(--colour-${colour ?? "muted"})`);
    element.classList.toggle("muted", colour === undefined);
    element.classList.toggle("trunk", TRUNKS.has(run));
    element.classList.toggle("chosen", chosen.includes(run));
    element.classList.toggle("dimmed", chosen.length > 0 && !lit.includes(run));
    if (element.matches("button")) element.setAttribute("aria-pressed", view.picked.includes(run));
  }
  for (const layer of all(".runs")) {
    layer.querySelector(".raised")?.remove();
    const group = layer.querySelector(`[data-run="${hovered}"]`);
    if (group) layer.appendChild(group.cloneNode(true)).classList.add("raised");
  }
}

function draw() {
  const shared = sharedAxis();
  for (const [figure, width] of all("figure").map((each) => [each, each.clientWidth || 600])) {
    const [kind, index] = figure.id.split("-");
    const drawChart = kind === "curves" ? drawCurves : drawScatter;
    drawn.set(figure, drawChart(figure, DATA[kind][index], width, shared));
  }
  for (const key of all("#legend [data-run]")) key.hidden = !isProminent(Number(key.dataset.run));
  for (const note of all("[data-axis]")) note.hidden = note.dataset.axis !== view.x;
  switches.x.value = view.x;
  for (const name of ["log", "smooth", "whole"]) switches[name].checked = view[name];
  switches.reset.disabled = !view.zoom && !view.picked.length;
  paint();
}

// The address keeps the view, so that a reload or a link shows the same.
function change(choices) {
  Object.assign(view, choices);
  const query = new URLSearchParams({ x: view.x, log: view.log });
  for (const run of view.picked) query.append("run", RUNS[run].name);
  draw();
  if (location.protocol !== "about:") history.replaceState(null, "", `#${query}`);
}

function readAddress() {
  const query = new URLSearchParams(location.hash.slice(1));
  const axes = all("[name=x]:enabled").map((input) => input.value);
  if (axes.includes(query.get("x"))) view.x = query.get("x");
  if (query.has("log")) view.log = query.get("log") === "true";
  const named = query.getAll("run").map((name) => RUNS.findIndex((run) => run.name === name));
  view.picked = named.filter((run) => run >= 0);
}

function toggle(run) {
  const others = view.picked.filter((each) => each !== run);
  change({ picked: others.length < view.picked.length ? others : [...others, run] });
}

function hover(run) {
  if (run === hovered) return;
  hovered = run;
  paint();
}

function distanceToLine([x, y], points) {
  return least(
    points.map(([ax, ay], index) => {
      const [bx, by] = points[index + 1] ?? [ax, ay];
      const [dx, dy] = [bx - ax, by - ay];
      const along = clamp(((x - ax) * dx + (y - ay) * dy) / (dx * dx + dy * dy || 1), 0, 1);
      return Math.hypot(ax + along * dx - x, ay + along * dy - y);
    }),
  );
}

function nearest(things, distanceOf, reach = Infinity) {
  const distances = things.map(distanceOf);
  return least(distances) <= reach ? things[distances.lastIndexOf(least(distances))] : undefined;
}

// Finds the event under the pointer, or else the closest point of the closest line.
function targetAt(figure, [x, y]) {
  const { shapes } = drawn.get(figure);
  const away = ({ point }) => Math.hypot(point[0] - x, point[1] - y);
  const handicap = (run) => (view.picked.includes(run) ? 0 : isProminent(run) ? 2 : 4);
  const marked = shapes.filter(({ run }) => isProminent(run) || run === hovered);
  const events = marked.flatMap(({ targets }) => targets.filter(({ isEvent }) => isEvent));
  const shape = nearest(shapes, (s) => distanceToLine([x, y], s.points) + handicap(s.run), REACH);
  const points = shape?.targets.filter(({ isEvent }) => !isEvent) ?? [];
  return nearest(events, away, 8) ?? nearest(points, ({ point }) => Math.abs(point[0] - x));
}

function showTip(figure, target, event) {
  document.querySelector(".pointer")?.remove();
  hover(target?.run ?? null);
  tip.hidden = !target;
  if (!target) return;
  const { name, settings } = RUNS[target.run];
  const lines = [name, ...target.text(), settings].filter(Boolean);
  tip.replaceChildren(
    ...lines.map((textContent) => Object.assign(document.createElement("div"), { textContent })),
  );
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const isLow = event.clientY + tip.offsetHeight + 24 > innerHeight;
  tip.style.left = `${clamp(event.clientX + 14, 8, room)}px`;
  tip.style.top = `${event.clientY + (isLow ? -tip.offsetHeight - 12 : 18)}px`;
  const [cx, cy] = target.point;
  add(figure.querySelector(".runs"), "circle", { class: "pointer", cx, cy, r: 6 });
}

// A click singles out a run. A drag across a chart of curves zooms all of them.
function followPointer(figure) {
  const svg = figure.querySelector("svg");
  let start = null;
  const placeOfPointer = (event) => {
    const { left, top, width } = svg.getBoundingClientRect();
    return [clamp(event.clientX - left, BOX.left, width - BOX.right), event.clientY - top];
  };
  const isDragged = (x) => start !== null && drawn.get(figure).valueAt && Math.abs(x - start) > 8;
  const stop = () => {
    start = null;
    svg.querySelector(".dragged")?.remove();
    showTip(figure, undefined);
  };
  svg.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    [start] = placeOfPointer(event);
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    const [x, y] = placeOfPointer(event);
    svg.querySelector(".dragged")?.remove();
    showTip(figure, isDragged(x) ? undefined : targetAt(figure, [x, y]), event);
    if (!isDragged(x)) return;
    const span = { x: Math.min(x, start), width: Math.abs(x - start) };
    add(svg, "rect", { class: "dragged", ...span, y: BOX.top, height: BOX.bottom - BOX.top });
  });
  svg.addEventListener("pointerup", (event) => {
    if (start === null) return;
    const [x, y] = placeOfPointer(event);
    const ends = isDragged(x) && [Math.min(x, start), Math.max(x, start)];
    const target = targetAt(figure, [x, y]);
    stop();
    if (ends) change({ zoom: ends.map(drawn.get(figure).valueAt) });
    else if (target) toggle(target.run);
  });
  svg.addEventListener("pointerleave", stop);
  svg.addEventListener("pointercancel", stop);
}

for (const button of all("button[data-run]")) {
  const run = Number(button.dataset.run);
  button.addEventListener("click", () => toggle(run));
  button.addEventListener("pointerenter", () => hover(run));
  button.addEventListener("pointerleave", () => hover(null));
}
for (const input of switches.x) {
  input.addEventListener("change", () => change({ x: input.value, zoom: null }));
}
switches.log.addEventListener("change", () => change({ log: switches.log.checked, zoom: null }));
for (const name of ["smooth", "whole"]) {
  switches[name].addEventListener("change", () => change({ [name]: switches[name].checked }));
}
switches.reset.addEventListener("click", () => change({ zoom: null, picked: [] }));
switches.pick?.addEventListener("change", () => {
  const run = Number(switches.pick.value);
  switches.pick.value = "";
  toggle(run);
});
all("figure").forEach(followPointer);
addEventListener("resize", draw);
readAddress();
draw();
