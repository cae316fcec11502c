// Choosing the size of each canvas, so that the maps fit the page's width.
/** @import { Layer } from "./layers.js" */
/** @import { View } from "./view.js" */
import { Ruler } from "./ruler.js";

// All lengths are in CSS pixels.
const MAP_MARGIN = 32; // for a map's row numbers, and the gap to the next map
const PLOT_LABEL_WIDTH = 84;
const MAX_WIDTH = 1024;
const MAX_HEIGHT = 512;
const MAX_ELEMENT_SIZE = 32;
const MIN_MAP_SIDE = 96; // A thinner map is stretched.
const PLOT_HEIGHT = 140;
const STRIP_HEIGHT = 28;
const MAX_MAPS_PER_LINE = 4;
// Maps that are this many times as wide as tall are best read one above the other.
const THIN_ASPECT = 8;
// A side may shrink to this share of its length, to give all its cells the same size.
const MIN_EVEN_SHARE = 0.75;

/**
 * Return whether a layer is drawn as a line, and not as a map or a strip.
 * @param {View} view
 * @param {Layer} layer
 */
export function isPlot(view, layer) {
  return view.rowAxis === null && layer.type === "numbers";
}

/**
 * Return the width and the height of a layer's canvas, in the screen's own pixels.
 * @param {View} view
 * @param {Layer} layer
 * @param {number} pageWidth
 */
export function chooseCanvasSize(view, layer, pageWidth) {
  const { shape, grid, layers } = view.picture;
  const columns = shape[view.columnAxis];
  if (view.rowAxis === null) {
    const width = Math.min(pageWidth - PLOT_LABEL_WIDTH, MAX_WIDTH, 2 * columns * MAX_ELEMENT_SIZE);
    const height = isPlot(view, layer) ? PLOT_HEIGHT : STRIP_HEIGHT;
    return [toScreenPixels(width, grid[view.columnAxis]), toScreenPixels(height, 1)];
  }
  const rows = shape[view.rowAxis];
  const maps = layers.length * view.listSlices().length;
  const perLine = countMapsPerLine(view, pageWidth);
  const maxWidth = Math.min(pageWidth / perLine - MAP_MARGIN, MAX_WIDTH);
  const maxHeight = maps > 3 ? MAX_HEIGHT / 2 : MAX_HEIGHT;
  const elementSize = Math.min(maxWidth / columns, maxHeight / rows, MAX_ELEMENT_SIZE);

  /** @param {number} length */
  const stretch = (length) =>
    Math.max(length * elementSize, Math.min(length * MAX_ELEMENT_SIZE, MIN_MAP_SIDE, maxWidth));
  return [
    toScreenPixels(stretch(columns), grid[view.columnAxis]),
    toScreenPixels(stretch(rows), grid[view.rowAxis]),
  ];
}

/**
 * Return how many figures lie side by side. The layers of one slice share a line if they fit.
 * @param {View} view
 * @param {number} pageWidth
 */
export function countMapsPerLine(view, pageWidth) {
  const { shape, layers } = view.picture;
  const maps = layers.length * view.listSlices().length;
  if (view.rowAxis === null) return 1;
  const isThin = shape[view.columnAxis] >= THIN_ASPECT * shape[view.rowAxis];
  if (isThin && maps <= MAX_MAPS_PER_LINE) return 1;
  const fitting = Math.max(Math.floor(pageWidth / (MIN_MAP_SIDE + MAP_MARGIN)), 1);
  if (layers.length > 1) return fitting >= layers.length ? layers.length : 1;
  return Math.min(maps, MAX_MAPS_PER_LINE, fitting);
}

/**
 * Return a length in the screen's own pixels: if it costs little, a whole number for each cell.
 * @param {number} length
 * @param {number} blocks
 */
function toScreenPixels(length, blocks) {
  const pixels = Math.max(Math.floor(length * devicePixelRatio), 1);
  const { cells } = new Ruler(null, 0, blocks, pixels);
  const even = pixels - (pixels % cells);
  return even >= Math.max(MIN_EVEN_SHARE * pixels, cells * devicePixelRatio) ? even : pixels;
}
