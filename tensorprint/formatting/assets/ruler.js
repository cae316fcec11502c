// How the visible blocks along one side of a canvas map to its pixels.
//
// A "cell" is a run of blocks that is drawn in one colour. It is at least one CSS pixel long, and
// its edges lie on the screen's own pixels, so the browser never has to scale anything.
import { clamp } from "./numbers.js";

export class Ruler {
  /**
   * @param {number | null} axis null for the one row of a vector
   * @param {number} start the first visible block
   * @param {number} length the number of visible blocks
   * @param {number} pixels the screen's pixels along this side
   */
  constructor(axis, start, length, pixels) {
    this.axis = axis;
    this.start = start;
    this.stop = start + length;
    this.pixels = pixels;
    const maxCells = Math.max(Math.floor(pixels / Math.max(devicePixelRatio, 1)), 1);
    this.blocksPerCell = Math.ceil(length / maxCells);
    this.cells = Math.ceil(length / this.blocksPerCell);
  }

  /** The mean length of a cell, in CSS pixels. */
  get cellSize() {
    return this.pixels / this.cells / devicePixelRatio;
  }

  /**
   * Return the first pixel of a cell.
   * @param {number} cell
   */
  pixelOf(cell) {
    return Math.floor((cell * this.pixels) / this.cells);
  }

  /**
   * Return the cell that is drawn at a distance, in the screen's pixels, along this side.
   * @param {number} distance
   */
  cellAt(distance) {
    const pixel = clamp(Math.floor(distance), 0, this.pixels - 1);
    return Math.ceil(((pixel + 1) * this.cells) / this.pixels) - 1;
  }

  /**
   * Return the first block of a cell. That of the next cell is where this one stops.
   * @param {number} cell
   */
  firstBlockOf(cell) {
    return Math.min(this.start + cell * this.blocksPerCell, this.stop);
  }

  /**
   * Return the cell that shows a block, or null if the block is out of view.
   * @param {number[]} blockIndex
   */
  findCell(blockIndex) {
    const entry = this.axis === null ? 0 : blockIndex[this.axis];
    if (entry < this.start || entry >= this.stop) return null;
    return Math.floor((entry - this.start) / this.blocksPerCell);
  }
}
