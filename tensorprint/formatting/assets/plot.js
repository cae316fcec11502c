// Painting a vector as a line, which becomes an envelope where a cell has several elements.
/** @import { Extremes } from "./reduce.js" */
/** @import { Ruler } from "./ruler.js" */
import { COLORS, shadeElement } from "./colors.js";
import { clamp, normalize } from "./numbers.js";
import { NO_ELEMENT } from "./reduce.js";

const PLOT_MARGIN = 4; // CSS pixels above and below the scale, for the dots at its ends
const MIN_DOT_SPACING = 6; // CSS pixels

/**
 * Paint every cell, and return the mark of each.
 * @param {CanvasRenderingContext2D} context
 * @param {Ruler} columns
 * @param {Extremes[]} cells
 */
export function paintPlot(context, columns, cells) {
  const { width, height } = context.canvas;
  const { keys, scale } = cells[0].layer;
  const thickness = Math.ceil(devicePixelRatio);
  const margin = PLOT_MARGIN * thickness;

  /**
   * Return the row of pixels for a value. Those off the scale go to the edge.
   * @param {number | bigint} value
   */
  function heightOf(value) {
    const share = scale.low === scale.high ? 0.5 : normalize(Number(value), scale.low, scale.high);
    return clamp(Math.round(margin + (1 - share) * (height - 2 * margin)), 0, height - thickness);
  }

  context.fillStyle = `rgb(${COLORS.zero})`;
  context.fillRect(0, 0, width, height);
  if (scale.low < 0 && scale.high > 0) {
    context.fillStyle = "#0003";
    context.fillRect(0, heightOf(0), width, thickness);
  }

  context.fillStyle = context.strokeStyle = `rgb(${COLORS.negative})`;
  context.lineWidth = thickness;
  context.lineJoin = "bevel";
  context.beginPath();
  cells.forEach(({ min, max }, cell) => {
    if (min === NO_ELEMENT) return;
    const centre = (columns.pixelOf(cell) + columns.pixelOf(cell + 1)) / 2;
    // The line visits the two extremes in the order in which the vector has them.
    const [entry, exit] = [Math.min(min, max), Math.max(min, max)].map((offset) => heightOf(keys[offset]));
    if (cells[cell - 1]?.special === NO_ELEMENT) context.lineTo(centre, entry + thickness / 2);
    context.moveTo(centre, exit + thickness / 2);
  });
  context.stroke();

  cells.forEach(({ min, max }, cell) => {
    if (min === NO_ELEMENT) return;
    const [left, right] = [columns.pixelOf(cell), columns.pixelOf(cell + 1)];
    const [top, bottom] = [heightOf(keys[max]), heightOf(keys[min])];
    if (min === max && columns.cellSize >= MIN_DOT_SPACING) {
      const dotLeft = Math.floor((left + right) / 2) - thickness;
      context.fillRect(dotLeft, top - thickness, 3 * thickness, 3 * thickness);
    } else {
      context.fillRect(left, top, right - left, bottom - top + thickness);
    }
  });
  return cells.map((extremes, cell) => paintPlotMark(context, columns, extremes, cell));
}

/**
 * Return whether a mark belongs at the bottom edge of a plot, and not at the top.
 * @param {string | undefined} mark
 */
export function isPlottedLow(mark) {
  return mark === "below" || mark === "-inf";
}

/**
 * Paint a value that has no place on the scale, and return its mark. It fills the cell's whole
 * height, unless the cell has finite values to show as well.
 * @param {CanvasRenderingContext2D} context
 * @param {Ruler} columns
 * @param {Extremes} extremes
 * @param {number} cell
 */
function paintPlotMark(context, columns, extremes, cell) {
  const { color, mark } = shadeElement(extremes.layer, extremes.drawn);
  if (!mark) return undefined;
  const { height } = context.canvas;
  const left = columns.pixelOf(cell);
  const length = extremes.min === NO_ELEMENT ? height : 2 * PLOT_MARGIN * Math.ceil(devicePixelRatio);
  context.fillStyle = `rgb(${color})`;
  context.fillRect(left, isPlottedLow(mark) ? height - length : 0, columns.pixelOf(cell + 1) - left, length);
  return mark;
}
