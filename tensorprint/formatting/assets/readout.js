// The text of elements: each value is one that the tensor holds, with its own index.
/** @import { Cell, Figure } from "./figure.js" */
/** @import { Picture } from "./picture.js" */
import { showsMismatches } from "./layers.js";
import { NO_ELEMENT } from "./reduce.js";

/**
 * Return an element's index, and its value in each layer.
 * @param {Picture} picture
 * @param {number} offset
 */
export function describeElement(picture, offset) {
  const index = picture.indexAt(offset);
  const place = picture.data.counts ? picture.formatBlock(picture.blockOf(index)) : picture.formatIndex(index);
  const values = picture.layers.map((layer) =>
    layer.type === "errors" ? layer.format(offset) : `${layer.title} ${layer.format(offset)}`.trim(),
  );
  return [place, ...values].join("  ");
}

/**
 * Return a line for the element that a cell is drawn from, and for the cell's other extremes.
 * @param {Figure} figure
 * @param {Cell} cell
 */
export function describeCell(figure, cell) {
  const { picture, image } = figure.view;
  const { drawn, extremes } = figure.readCell(cell);
  const lines = drawn.map((offset) => describeElement(picture, offset));
  if (image || showsMismatches(figure.layer)) return lines;
  const { min, max } = extremes;
  if (min === NO_ELEMENT) return lines;
  if (min === max) {
    if (min !== drawn[0]) lines.push(describeElement(picture, min));
    return lines;
  }
  if (drawn[0] === min) return [`${lines[0]}  (min)`, `${describeElement(picture, max)}  (max)`];
  if (drawn[0] === max) return [`${lines[0]}  (max)`, `${describeElement(picture, min)}  (min)`];
  return [lines[0], `${describeElement(picture, min)}  (min)`, `${describeElement(picture, max)}  (max)`];
}

/**
 * Show lines of text beside the pointer, on whichever side keeps them within `root`.
 * @param {HTMLElement} readout
 * @param {HTMLElement} root
 * @param {MouseEvent} event
 * @param {string[]} lines
 */
export function showReadout(readout, root, event, lines) {
  const gap = 14;
  readout.textContent = lines.join("\n");
  readout.hidden = false;
  const box = root.getBoundingClientRect();
  const [x, y] = [event.clientX - box.left, event.clientY - box.top];
  const fitsBelow = y + gap + readout.offsetHeight <= box.height;
  readout.style.left = `${Math.max(Math.min(x + gap, box.width - readout.offsetWidth), 0)}px`;
  readout.style.top = `${fitsBelow ? y + gap : y - gap - readout.offsetHeight}px`;
}
