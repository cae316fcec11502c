// One map or plot: its canvas, its caption, the numbers along its sides, and its cursor.
/** @import { Layer } from "./layers.js" */
/** @import { Ruler } from "./ruler.js" */
/** @import { View } from "./view.js" */
import { chooseImageElements, colorRing, shadeCell, shadeImageCell } from "./colors.js";
import { append } from "./dom.js";
import { findTileEdges, paintHeatmap } from "./heatmap.js";
import { chooseCanvasSize, isPlot } from "./layout.js";
import { formatEnds, range } from "./numbers.js";
import { withEntry } from "./picture.js";
import { isPlottedLow, paintPlot } from "./plot.js";
import { makeCellReducer } from "./reduce.js";
import { chooseRingedCells } from "./rings.js";

// Cells of at least this many CSS pixels a side are easy to see without a ring.
const MIN_PLAIN_CELL = 8;

/** @typedef {[row: number, column: number]} Cell */

export class Figure {
  /**
   * @param {Element} parent
   * @param {View} view
   * @param {Layer} layer
   * @param {number} pageWidth
   */
  constructor(parent, view, layer, pageWidth) {
    this.view = view;
    this.layer = layer;
    const figure = append(parent, "figure", view.rowAxis === null ? "tp-vector" : "");
    this.caption = append(figure, "figcaption");
    this.rowTicks = append(figure, "div", "tp-ticks tp-down");
    this.frame = append(figure, "div", "tp-frame");
    this.columnTicks = append(figure, "div", "tp-ticks tp-across");
    this.canvas = append(this.frame, "canvas");
    this.rings = append(this.frame, "div");
    this.selectionBox = append(this.frame, "div", "tp-cursor tp-selected");
    this.pointerBox = append(this.frame, "div", "tp-cursor tp-pointed");
    this.pointerBox.hidden = true;

    [this.canvas.width, this.canvas.height] = chooseCanvasSize(view, layer, pageWidth);
    this.canvas.style.width = `${this.canvas.width / devicePixelRatio}px`;
    this.canvas.style.height = `${this.canvas.height / devicePixelRatio}px`;
    this.rows = view.makeRuler(view.rowAxis, this.canvas.height);
    this.columns = view.makeRuler(view.columnAxis, this.canvas.width);
    this.slice = view.selectedBlock;
    this.paintedKey = "";
    /** @type {Cell[]} */
    this.ringedCells = [];
    /** @type {Set<string | undefined>} The marks that are in view, for the legend. */
    this.marks = new Set();
  }

  /**
   * Show a slice, at the view's zoom.
   * @param {number[]} slice
   */
  show(slice) {
    const { view } = this;
    this.slice = slice;
    this.rows = view.makeRuler(view.rowAxis, this.canvas.height);
    this.columns = view.makeRuler(view.columnAxis, this.canvas.width);
    const key = JSON.stringify([this.formatSlice(slice), view.origin, view.zoomLevel]);
    if (key !== this.paintedKey) {
      this.paintedKey = key;
      this.writeLabels();
      this.paint();
    }
    this.moveBox(this.selectionBox, view.selectedBlock);
  }

  /** Return a cell reducer for the layer, or for each channel of an image. */
  makeReducers() {
    const { picture, image } = this.view;
    const slices = image
      ? range(0, picture.grid[image.channelAxis]).map((at) => withEntry(this.slice, image.channelAxis, at))
      : [this.slice];
    return slices.map((slice) => makeCellReducer(picture, this.layer, slice, this.rows, this.columns));
  }

  /**
   * Return the offsets of the elements that a cell is drawn from, and all that stand for it.
   * @param {Cell} cell
   */
  readCell([row, column]) {
    const channels = this.makeReducers().map((reduceCell) => reduceCell(row, column));
    const drawn = this.view.image ? chooseImageElements(channels) : [channels[0].drawn];
    return { drawn, extremes: channels[0] };
  }

  paint() {
    const { view, rows, columns } = this;
    const context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d"));
    const reducers = this.makeReducers();
    const { image } = view;
    let marks;
    if (isPlot(view, this.layer)) {
      marks = paintPlot(context, columns, range(0, columns.cells).map((at) => reducers[0](0, at)));
    } else if (image) {
      marks = paintHeatmap(context, rows, columns, (row, column) =>
        shadeImageCell(reducers.map((reduceCell) => reduceCell(row, column)), image.levels),
      );
    } else {
      marks = paintHeatmap(context, rows, columns, (row, column) => shadeCell(reducers[0](row, column)));
    }
    this.marks = new Set(marks);
    this.paintTiles(context);
    this.placeRings(marks);
  }

  /** @param {CanvasRenderingContext2D} context */
  paintTiles(context) {
    const { picture, rowAxis, columnAxis } = this.view;
    const { tile } = picture.data;
    if (!tile) return;
    context.fillStyle = "#0005";
    for (const x of findTileEdges(this.columns, tile[1], picture.block[columnAxis])) {
      context.fillRect(x, 0, 1, this.canvas.height);
    }
    if (rowAxis === null) return;
    for (const y of findTileEdges(this.rows, tile[0], picture.block[rowAxis])) {
      context.fillRect(0, y, this.canvas.width, 1);
    }
  }

  /** @param {(string | undefined)[]} marks */
  placeRings(marks) {
    const { rows, columns } = this;
    this.rings.replaceChildren();
    this.ringedCells = [];
    if (Math.min(rows.cellSize, columns.cellSize) >= MIN_PLAIN_CELL) return;
    for (const number of chooseRingedCells(marks, columns.cells)) {
      const [row, column] = [Math.floor(number / columns.cells), number % columns.cells];
      const ring = append(this.rings, "div", "tp-ring");
      ring.style.borderColor = `rgb(${colorRing(marks[number] ?? "")})`;
      ring.style.top = `${(100 * (row + 0.5)) / rows.cells}%`;
      if (isPlot(this.view, this.layer)) ring.style.top = isPlottedLow(marks[number]) ? "100%" : "0";
      ring.style.left = `${(100 * (column + 0.5)) / columns.cells}%`;
      this.ringedCells.push([row, column]);
    }
  }

  writeLabels() {
    const { view, layer } = this;
    const hasSlices = view.galleryAxes.length + view.sliderAxes.length > 0;
    this.caption.textContent = `${layer.title} ${hasSlices ? this.formatSlice(this.slice) : ""}`.trim();
    const valueLabels = isPlot(view, layer) ? formatEnds(layer.scale.low, layer.scale.high).reverse() : [];
    writeTicks(this.rowTicks, view.rowAxis === null ? valueLabels : this.listTicks(this.rows));
    writeTicks(this.columnTicks, this.listTicks(this.columns));
  }

  /**
   * Return the first visible index along a side, the name of its axis, and the last index.
   * @param {Ruler} ruler
   */
  listTicks({ axis, start, stop }) {
    if (axis === null) return [];
    const { picture } = this.view;
    const last = Math.min(stop * picture.block[axis], picture.shape[axis]) - 1;
    return [String(start * picture.block[axis]), picture.formatAxis(axis), String(last)];
  }

  /**
   * Return the slice that holds a block, as "[2, :, :]", or as "head 2" if the axes have names.
   * @param {number[]} blockIndex
   */
  formatSlice(blockIndex) {
    const { picture, plane, image } = this.view;
    const entries = blockIndex.map((entry, axis) =>
      plane.includes(axis) || axis === image?.channelAxis ? ":" : picture.formatSpan(axis, entry),
    );
    const { names } = picture.data;
    if (names.includes(null)) return `[${entries.join(", ")}]`;
    return entries.flatMap((entry, axis) => (entry === ":" ? [] : [`${names[axis]}\u00a0${entry}`])).join(", ");
  }

  /**
   * Put a box around the cell that shows a block, or hide it if this figure does not show that.
   * @param {HTMLElement} box
   * @param {number[] | null} blockIndex
   */
  moveBox(box, blockIndex) {
    const isInSlice = blockIndex && this.formatSlice(blockIndex) === this.formatSlice(this.slice);
    const row = isInSlice ? this.rows.findCell(blockIndex) : null;
    const column = isInSlice ? this.columns.findCell(blockIndex) : null;
    box.hidden = row === null || column === null;
    if (row === null || column === null) return;
    box.style.top = `${this.rows.pixelOf(row) / devicePixelRatio}px`;
    box.style.left = `${this.columns.pixelOf(column) / devicePixelRatio}px`;
    box.style.height = `${this.rows.cellSize}px`;
    box.style.width = `${this.columns.cellSize}px`;
  }
}

/**
 * @param {HTMLElement} ticks
 * @param {string[]} labels
 */
function writeTicks(ticks, labels) {
  ticks.replaceChildren();
  for (const label of labels) append(ticks, "span", "", label);
}
