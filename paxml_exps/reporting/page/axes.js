// Arithmetic for the charts: scales, ticks, the writing of numbers, and smoothing.

const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function quantile(values, share) {
  return [...values].sort((a, b) => a - b)[Math.floor(share * (values.length - 1))];
}

// Returns the value at `x` of the line through the points, which is level beyond its ends.
function interpolate(xs, ys, x) {
  let [low, high] = [0, xs.length - 1];
  if (x <= xs[low]) return ys[low];
  if (x >= xs[high]) return ys[high];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] <= x) low = middle;
    else high = middle;
  }
  return ys[low] + ((ys[high] - ys[low]) * (x - xs[low])) / (xs[high] - xs[low]);
}

// Fits a straight line around each point. Unlike a moving average, that does not lag behind a
// falling loss at the ends. The window is narrow at first, where the loss falls steeply. A
// median of three goes first, so that one spike does not lift its neighbours.
function smoothed(steps, raw, reach) {
  const values = raw.map((value, i) => quantile([raw[i - 1] ?? value, value, raw[i + 1] ?? value], 0.5));
  let first = 0;
  return steps.map((step, index) => {
    const width = Math.min(reach, step / 4);
    while (steps[first] < step - width) first++;
    let [w, x, y, xx, xy] = [0, 0, 0, 0, 0];
    let [count, low, high] = [0, Infinity, -Infinity];
    for (let i = first; i < steps.length && steps[i] < step + width; i++, count++) {
      const d = (steps[i] - step) / width;
      const weight = 1 - d * d;
      w += weight;
      x += weight * d;
      y += weight * values[i];
      xx += weight * d * d;
      xy += weight * d * values[i];
      [low, high] = [Math.min(low, values[i]), Math.max(high, values[i])];
    }
    return count < 4 ? raw[index] : clamp((y * xx - x * xy) / (w * xx - x * x), low, high);
  });
}

function plainNumber(value, digits = 6) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  if (size && (size < 1e-3 || size >= 1e7)) return rounded.toExponential().replace("e+", "e");
  return rounded.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

function shortCount(value, digits = 6) {
  for (const [unit, letter] of [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]]) {
    if (Math.abs(value) >= unit) return plainNumber(value / unit, digits) + letter;
  }
  return plainNumber(value, digits);
}

function evenTicks(low, high, count, isWhole) {
  const rough = Math.max((high - low) / count, isWhole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.ceil(low / gap - 1e-9);
  const length = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * gap);
}

function logTicks(low, high, count, isWhole) {
  for (const factors of [[1], [1, 3], [1, 2, 5]]) {
    const ticks = [];
    for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
      ticks.push(...factors.map((factor) => Number(`${factor}e${power}`)));
    }
    const inside = ticks.filter((tick) => low <= tick && tick <= high);
    const stride = Math.ceil(inside.length / (count + 1));
    if (inside.length >= 3) return inside.filter((_, index) => index % stride === 0);
  }
  return evenTicks(low, high, count, isWhole).filter((tick) => tick > 0);
}

// Maps the values from `low` to `high`, with a margin beyond each, to the pixels `from` to `to`.
function makeAxis([low, high], [from, to], { isLog, isWhole, margins = [0.04, 0.04] }) {
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  let [a, b] = [warp(low), warp(high)];
  if (b - a <= 1e-9 * Math.abs(a)) {
    const room = isLog || isWhole ? 1 : Math.abs(a) / 20 || 1;
    [a, b] = [a || isLog ? a - room : 0, b + room];
  }
  [a, b] = [a - margins[0] * (b - a), b + margins[1] * (b - a)];
  return {
    pixel: (value) => from + ((warp(value) - a) / (b - a)) * (to - from),
    value: (pixel) => unwarp(a + ((pixel - from) / (to - from)) * (b - a)),
    ticks: (count) => (isLog ? logTicks : evenTicks)(unwarp(a), unwarp(b), count, isWhole),
  };
}
