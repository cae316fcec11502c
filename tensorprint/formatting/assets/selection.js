// The selected element among its neighbours, as tables of exact values.
/** @import { Layer } from "./layers.js" */
/** @import { View } from "./view.js" */
import { append } from "./dom.js";
import { FINITE, KIND_NAMES, PASSES, showsMismatches } from "./layers.js";
import { clamp, range } from "./numbers.js";
import { withEntry } from "./picture.js";
import { describeElement } from "./readout.js";

// The elements a side of a table. summary/fit_picture.py keeps as many around the first selection.
const TABLE_SIDE = 7;
const PAIR_TABLE_SIDE = 5;
const MAX_LISTED = 12;

/**
 * Return the line that says what is selected.
 * @param {View} view
 */
export function describeSelection({ picture, selected }) {
  const offset = picture.find(selected);
  if (offset !== undefined) return describeElement(picture, offset);
  return `${picture.formatIndex(selected)} is not among the elements that this reduced picture keeps.`;
}

/**
 * Fill `parent` with tables around the selection; or, where the page lacks the neighbours, with
 * the elements that it keeps of that block.
 * @param {HTMLElement} parent
 * @param {View} view
 */
export function writeNeighbours(parent, view) {
  const { picture, selected, rowAxis, columnAxis } = view;
  parent.replaceChildren();
  if (picture.data.counts) return;
  const side = picture.layers.length > 1 ? PAIR_TABLE_SIDE : TABLE_SIDE;

  /** @param {number} axis */
  function listNear(axis) {
    const length = Math.min(picture.shape[axis], side);
    const start = clamp(selected[axis] - (length >> 1), 0, picture.shape[axis] - length);
    return range(start, start + length);
  }

  const columns = listNear(columnAxis);
  const rows = rowAxis === null ? [selected] : listNear(rowAxis).map((at) => withEntry(selected, rowAxis, at));
  const offsets = rows.map((row) => columns.map((at) => picture.find(withEntry(row, columnAxis, at))));
  if (offsets.flat().includes(undefined)) {
    writeBlockElements(parent, view);
    return;
  }
  const rowLabels = rows.map((row) => (rowAxis === null ? "" : String(row[rowAxis])));
  for (const layer of picture.layers.filter((layer) => !showsMismatches(layer))) {
    const table = append(parent, "table");
    append(table, "caption", "", `${layer.title} around ${picture.formatIndex(selected)}`.trim());
    const header = append(table, "tr");
    for (const label of ["", ...columns]) append(header, "th", "", String(label));
    offsets.forEach((rowOffsets, row) => {
      const line = append(table, "tr");
      append(line, "th", "", rowLabels[row]);
      for (const offset of /** @type {number[]} */ (rowOffsets)) appendValueCell(line, view, layer, offset);
    });
  }
}

/**
 * @param {HTMLElement} parent
 * @param {View} view
 */
function writeBlockElements(parent, view) {
  const { picture, selectedBlock } = view;
  const table = append(parent, "table");
  const offsets = picture.offsetsIn(selectedBlock);
  const first = Math.max(offsets.indexOf(picture.find(view.selected) ?? -1) + 1 - MAX_LISTED, 0);
  append(table, "caption", "", `kept of ${picture.formatBlock(selectedBlock)}`);
  const header = append(table, "tr");
  for (const label of ["", ...picture.layers.map((layer) => layer.title)]) append(header, "th", "", label);
  for (const offset of offsets.slice(first, first + MAX_LISTED)) {
    const line = append(table, "tr");
    append(line, "th", "", picture.formatIndex(picture.indexAt(offset)));
    for (const layer of picture.layers) appendValueCell(line, view, layer, offset);
  }
}

/**
 * @param {HTMLElement} line
 * @param {View} view
 * @param {Layer} layer
 * @param {number} offset
 */
function appendValueCell(line, { picture, selected }, layer, offset) {
  const cell = append(line, "td", "", layer.format(offset));
  const errors = picture.layers.find(showsMismatches);
  const kind = layer.kinds[offset];
  if (kind !== FINITE) cell.classList.add(`tp-${KIND_NAMES[kind].replace("-", "")}`);
  else if (errors && errors.keys[offset] !== PASSES) cell.classList.add("tp-bad");
  if (offset === picture.find(selected)) cell.classList.add("tp-picked");
}
