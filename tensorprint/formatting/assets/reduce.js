// The rule by which the elements under a cell are reduced, as in summary/extremes.py.
/** @import { Layer } from "./layers.js" */
/** @import { Picture } from "./picture.js" */
/** @import { Ruler } from "./ruler.js" */
import { FINITE } from "./layers.js";

export const NO_ELEMENT = -1;

/** The elements that stand for a cell. Each is an offset, or NO_ELEMENT. */
export class Extremes {
  /** @param {Layer} layer */
  constructor(layer) {
    this.layer = layer;
    this.min = NO_ELEMENT;
    this.max = NO_ELEMENT;
    this.special = NO_ELEMENT; // A NaN, or else an infinity, or else a masked element.
    this.count = 0; // of the finite elements
    this.nonzeroCount = 0;
  }

  /** @param {number} offset */
  add(offset) {
    const { keys, kinds } = this.layer;
    if (kinds[offset] !== FINITE) {
      if (this.special === NO_ELEMENT || kinds[offset] > kinds[this.special]) this.special = offset;
      return;
    }
    this.count++;
    if (keys[offset]) this.nonzeroCount++;
    if (this.min === NO_ELEMENT) {
      this.min = this.max = offset;
    } else if (keys[offset] < keys[this.min]) {
      this.min = offset;
    } else if (keys[offset] > keys[this.max]) {
      this.max = offset;
    }
  }

  /** How much further above the layer's median the maximum lies than the minimum lies below it. */
  get upwardSkew() {
    const { keys, scale } = this.layer;
    return Number(keys[this.max]) - scale.median - (scale.median - Number(keys[this.min]));
  }

  /** The element that gives the cell its colour: a special one, or else the most unusual. */
  get drawn() {
    if (this.special !== NO_ELEMENT) return this.special;
    return this.upwardSkew >= 0 ? this.max : this.min;
  }
}

/**
 * Return a function that reduces any cell of one slice of a layer.
 * @param {Picture} picture
 * @param {Layer} layer
 * @param {number[]} slice a block index, whose entries for the rulers' axes are ignored
 * @param {Ruler} rows
 * @param {Ruler} columns
 * @returns {(row: number, column: number) => Extremes}
 */
export function makeCellReducer(picture, layer, slice, rows, columns) {
  const corner = slice.map((entry, axis) => (axis === rows.axis || axis === columns.axis ? 0 : entry));
  const first = picture.blockNumber(corner);
  const [rowStride, columnStride] = [rows, columns].map(({ axis }) =>
    axis === null ? 0 : picture.gridStrides[axis],
  );
  const { offsetsByBlock } = picture;
  return (row, column) => {
    const extremes = new Extremes(layer);
    const [top, bottom] = [rows.firstBlockOf(row), rows.firstBlockOf(row + 1)];
    const [left, right] = [columns.firstBlockOf(column), columns.firstBlockOf(column + 1)];
    for (let y = top; y < bottom; y++) {
      for (let x = left; x < right; x++) {
        const number = first + y * rowStride + x * columnStride;
        if (offsetsByBlock) offsetsByBlock[number].forEach((offset) => extremes.add(offset));
        else extremes.add(number);
      }
    }
    return extremes;
  };
}
