// The controls above the maps. Each function returns another that brings its control up to date.
/** @import { Faults } from "./faults.js" */
/** @import { View } from "./view.js" */
import { append, appendButton } from "./dom.js";
import { locateSelection, stepToFault } from "./faults.js";
import { formatCount } from "./numbers.js";

// The places along a slider at which a slice with faults can be marked.
const SLIDER_MARKS = 64;

/**
 * Append a slider for an axis, with a mark under each slice that has one of the faults.
 * @param {HTMLElement} parent
 * @param {View} view
 * @param {number} axis
 * @param {Faults | undefined} faults
 */
export function appendSlider(parent, view, axis, faults) {
  const { picture } = view;
  const last = picture.grid[axis] - 1;
  const label = append(parent, "label", "", picture.formatAxis(axis));
  const track = append(label, "span", "tp-track");
  const slider = append(track, "input");
  slider.type = "range";
  slider.max = String(last);
  slider.oninput = () => view.moveSelection(axis, slider.valueAsNumber);
  const shown = append(label, "span");
  shown.style.minWidth = `${picture.formatSpan(axis, last).length}ch`;

  const places = faults?.offsets.map((offset) => {
    const share = picture.blockOf(picture.indexAt(offset))[axis] / last;
    return Math.round(share * SLIDER_MARKS) / SLIDER_MARKS;
  });
  const marks = append(track, "span", "tp-slider-marks");
  for (const place of new Set(places)) append(marks, "i").style.left = `${100 * place}%`;
  if (faults) marks.title = `Slices with a ${faults.name}`;

  return () => {
    slider.value = String(view.selectedBlock[axis]);
    shown.textContent = picture.formatSpan(axis, view.selectedBlock[axis]);
  };
}

/**
 * @param {HTMLElement} parent
 * @param {View} view
 */
export function appendZoomButtons(parent, view) {
  const group = append(parent, "span", "tp-group");
  appendButton(group, "+", "Zoom in", () => view.zoom(1));
  appendButton(group, "−", "Zoom out", () => view.zoom(-1));
  const reset = appendButton(group, "", "Show all", () => view.resetZoom());
  return () => {
    reset.textContent = `${formatCount(2 ** view.zoomLevel)}x`;
  };
}

/**
 * Append the box in which an index can be typed.
 * @param {HTMLElement} parent
 * @param {View} view
 */
export function appendIndexBox(parent, view) {
  const { shape } = view.picture;
  const label = append(parent, "label", "", "index");
  const box = append(label, "input", "tp-index");
  const complaint = append(label, "span", "tp-bad");
  box.size = Math.min(shape.join(", ").length + 1, 30);
  box.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    const index = parseIndex(box.value, shape);
    if (index) view.select(index);
    else complaint.textContent = `not an index into [${shape.join(", ")}]`;
  };
  return () => {
    box.value = view.selected.join(", ");
    complaint.textContent = "";
  };
}

/**
 * Append the buttons that step through one kind of fault.
 * @param {HTMLElement} parent
 * @param {View} view
 * @param {Faults} faults
 */
export function appendFaultButtons(parent, view, faults) {
  const { name, offsets, total } = faults;
  const group = append(parent, "span", "tp-group");
  appendButton(group, "‹", `Previous ${name}`, () => stepToFault(view, faults, -1));
  appendButton(group, "›", `Next ${name}`, () => stepToFault(view, faults, 1));
  const label = append(group, "span", "tp-fault-count");
  const { counts, positions } = view.picture.data;
  let extent = formatCount(offsets.length);
  if (counts) extent += " blocks";
  else if (positions && offsets.length < total) extent += ` kept, of ${formatCount(total)}`;
  return () => {
    const { before, isOnFault } = locateSelection(view, faults);
    label.textContent = isOnFault ? `${name} ${formatCount(before + 1)} of ${extent}` : `${name}: ${extent}`;
  };
}

/**
 * Return the index that a text names, or null. It may be written as a report writes it, with the
 * names of the axes; it may count from the end; and it may leave out the axes of length 1.
 * @param {string} text
 * @param {number[]} shape
 */
function parseIndex(text, shape) {
  const words = text.split(/[\s,()[\]]+/).filter((word) => /^[-+.\d]/.test(word));
  const entries = words.map(Number);
  const skipsUnitAxes = entries.length < shape.length;
  const index = shape.map((length) => {
    const entry = skipsUnitAxes && length === 1 ? 0 : (entries.shift() ?? NaN);
    return entry < 0 ? entry + length : entry;
  });
  const isInside = index.every((entry, axis) => Number.isInteger(entry) && entry >= 0 && entry < shape[axis]);
  return isInside && entries.length === 0 ? index : null;
}
