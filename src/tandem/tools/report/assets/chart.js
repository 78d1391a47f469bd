"use strict";

// Strings among the children become text, never markup.
function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity));
  return node;
}
const createHtml = (tag, attributes, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createDot = (color) => createHtml("span", { class: "dot", style: `background: ${color}` });

function formatNumber(value) {
  if (!Number.isFinite(value)) return "";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(3)).toExponential();
  const notation = size >= 1e4 ? "compact" : "standard";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: 4 });
}

// Returns a function that maps the range of `values` to pixels [from, to]. Its `ticks` property
// lists round numbers within that range.
function createScale(values, from, to, logarithmic) {
  const transform = logarithmic ? Math.log10 : Number;
  let low = transform(values.reduce((a, b) => Math.min(a, b)));
  let high = transform(values.reduce((a, b) => Math.max(a, b)));
  if (high - low <= Math.abs(high) * 1e-9) {
    const margin = Math.abs(low) / 10 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const minSpacing = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(minSpacing));
  const spacing = unit * ([1, 2, 5].find((multiple) => multiple * unit >= minSpacing) ?? 10);
  const toPixel = (value) => from + ((transform(value) - low) / (high - low)) * (to - from);
  toPixel.ticks = [];
  for (let count = Math.ceil(low / spacing); count * spacing <= high; count++) {
    const tick = count * spacing + 0;
    toPixel.ticks.push(logarithmic ? Number((10 ** tick).toPrecision(3)) : tick);
  }
  return toPixel;
}

// Each line is {color, points: [[x, mean, min, max]]}. A band shows the min and max.
function renderChart(title, inputLines, logarithmic) {
  const isPlottable = (point) => point.every(Number.isFinite) && (!logarithmic || point[2] > 0);
  const lines = inputLines
    .map((line) => ({ ...line, points: line.points.filter(isPlottable) }))
    .filter((line) => line.points.length > 0);
  if (lines.length === 0) return [];
  const [width, height, left, right, top, bottom] = [400, 220, 52, 386, 8, 198];
  const allPoints = lines.flatMap((line) => line.points);
  const x = createScale(allPoints.map((point) => point[0]), left, right, false);
  const y = createScale(allPoints.flatMap((point) => point.slice(2)), bottom, top, logarithmic);
  const formatPoints = (points, column) => points.map((p) => `${x(p[0])},${y(p[column])}`).join(" ");

  const cursor = createSvg("line", { y1: top, y2: bottom });
  const plot = createSvg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    y.ticks.map((tick) => [
      createSvg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      createSvg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, formatNumber(tick)),
    ]),
    x.ticks.map((tick) =>
      createSvg("text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, formatNumber(tick))),
    cursor,
    lines.map(({ color, points }) => [
      createSvg("polygon", {
        points: `${formatPoints(points, 2)} ${formatPoints(points.toReversed(), 3)}`,
        fill: color,
        stroke: color,
        opacity: 0.2,
      }),
      createSvg("polyline", {
        points: formatPoints(points, 1),
        fill: "none",
        stroke: color,
        "stroke-width": 1.5,
      }),
      (points.length <= 40 ? points : []).map((p) =>
        createSvg("circle", { cx: x(p[0]), cy: y(p[1]), r: 2.5, fill: color })),
    ]),
  );

  const readout = createHtml("div", { class: "readout" });
  const updateReadout = (cursorX) => {
    const selectNearer = (a, b) =>
      Math.abs(x(b[0]) - cursorX) < Math.abs(x(a[0]) - cursorX) ? b : a;
    readout.replaceChildren(...lines.map(({ color, points }) => {
      const [position, value] = points.reduce(selectNearer);
      const positionLabel = createHtml("span", { class: "muted" }, ` at ${formatNumber(position)}`);
      return createHtml("span", {}, createDot(color), formatNumber(value), positionLabel);
    }));
    populateNode(cursor, { x1: cursorX, x2: cursorX }, []);
  };
  plot.onpointermove = (event) => {
    const box = plot.getBoundingClientRect();
    updateReadout(((event.clientX - box.left) / box.width) * width);
  };
  plot.onpointerleave = () => updateReadout(right);
  updateReadout(right);
  return createHtml("div", { class: "card" }, createHtml("h3", {}, title), plot, readout);
}
