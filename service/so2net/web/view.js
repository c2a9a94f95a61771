// Renders predictions. Strings from the service reach the DOM only through textContent.

import * as messages from "./messages.js";

export const MAX_BARS = 12;
export const $ = (id) => document.getElementById(id);

// Omitted fields are cleared.
export function showPrediction({
  headline = "–",
  summary,
  angle = null,
  alternatives = "",
  bars = [],
  note = "",
  curl,
  modelInput,
  boxes,
}) {
  $("label").textContent = headline;
  $("label").classList.toggle("long", headline.length > 3);
  $("confidence").textContent = summary;
  $("angle").textContent = angle === null ? "" : `${Math.round(angle)}° from upright`;
  $("alternatives").textContent = alternatives;
  $("needle").setAttribute("visibility", angle === null ? "hidden" : "visible");
  $("needle").setAttribute("transform", `rotate(${-angle})`);
  $("upright").disabled = angle === null;
  $("adjustments").textContent = note;
  $("curl").textContent = curl ?? "Draw something to see its curl command.";
  showBars(bars);
  showModelInput(modelInput ?? [[0]]);
  showBoxes($("model-input-boxes"), boxes);
}

// An empty `message` hides the element.
export function showError(element, message) {
  element.textContent = message;
  element.hidden = !message;
}

// With up to MAX_BARS classes, each keeps its index, which makes it visible that rotation does not change the bars.
export function createProbabilityBars(labels, top) {
  const probabilities = new Map(top.map((score) => [score.label, score.probability]));
  return (labels.length > MAX_BARS ? [...probabilities.keys()] : labels).map((label) => {
    const fraction = probabilities.get(label) ?? 0;
    return { label, fraction, text: top.length ? messages.formatPercent(fraction) : "" };
  });
}

export function createCountBars(counts) {
  const entries = Object.entries(counts).sort(([, first], [, second]) => second - first);
  return entries.map(([label, count]) => ({ label, fraction: count / entries[0][1], text: `× ${count}` }));
}

function showBars(bars) {
  const createSpan = (className) => Object.assign(document.createElement("span"), { className });
  while ($("bars").children.length > bars.length) $("bars").lastChild.remove();
  while ($("bars").children.length < bars.length) {
    const item = $("bars").appendChild(document.createElement("li"));
    item.append(createSpan("name"), createSpan("rail"), createSpan("value"));
    item.children[1].append(createSpan("fill"));
  }
  bars.forEach(({ label, fraction, text }, index) => {
    const [name, rail, value] = $("bars").children[index].children;
    name.textContent = name.title = label;
    rail.firstChild.style.width = messages.formatPercent(fraction);
    value.textContent = text;
  });
}

// Rows of pixels, or a bitmap. Channels beyond the third are not shown.
function showModelInput(modelInput) {
  const [canvas, isRows] = [$("model-input"), Array.isArray(modelInput)];
  [canvas.width, canvas.height] = isRows
    ? [modelInput.length, modelInput.length]
    : [modelInput.width, modelInput.height];
  canvas.classList.toggle("pixelated", isRows);
  if (!isRows) return canvas.getContext("2d").drawImage(modelInput, 0, 0);
  const toRgb = (cell) => (Array.isArray(cell) ? [cell[0], cell[1], cell[2] ?? 0] : [cell, cell, cell]);
  const pixels = modelInput.flat().flatMap((cell) => [...toRgb(cell), 255]);
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), modelInput.length), 0, 0);
}

// The SVG overlays a square in which the image is centered, so its viewBox can use the image's pixel coordinates.
export function showBoxes(svg, { objects, size } = { objects: [], size: [1, 1] }) {
  const createSvgElement = (name, attributes) => {
    const element = document.createElementNS(svg.namespaceURI, name);
    for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
    return element;
  };
  svg.setAttribute("viewBox", `0 0 ${size.join(" ")}`);
  svg.replaceChildren();
  for (const { box, label, status } of objects) {
    const [left, top, right, bottom] = box;
    const fontSize = Math.min(
      Math.max(...size) / (label.length > 3 ? 28 : 14),
      Math.max(right - left, bottom - top) / 2,
    );
    const name = createSvgElement("text", {
      x: left,
      y: Math.max(top - fontSize / 4, fontSize),
      "font-size": fontSize,
    });
    name.textContent = status === "ok" ? label : "?";
    const group = svg.appendChild(createSvgElement("g", { class: status }));
    group.append(createSvgElement("rect", { x: left, y: top, width: right - left, height: bottom - top }), name);
  }
}
