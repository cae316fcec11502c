// Where the elements that the page holds lie in the tensor.
//
// An "offset" counts along the layers' arrays, an "index" is an element's place in the tensor, and
// a "block index" is a block's place in the grid of blocks. Unless the picture is reduced, a block
// is one element.
/** @import { PictureData } from "./data.js" */
import { decodeNumbers } from "./data.js";
import { decodeLayers } from "./layers.js";
import { range } from "./numbers.js";

export class Picture {
  /** @param {PictureData} data */
  constructor(data) {
    this.data = data;
    this.shape = data.shape;
    this.block = data.block;
    this.grid = data.shape.map((length, axis) => Math.ceil(length / data.block[axis]));
    this.gridStrides = this.grid.map((_, axis) => product(this.grid.slice(axis + 1)));
    this.layers = decodeLayers(data);
    this.positions = data.positions ? decodeNumbers(data.positions) : null;
    /** @type {number[][] | null} The offsets in each block, if the picture is reduced. */
    this.offsetsByBlock = null;
    if (this.positions) {
      this.offsetsByBlock = range(0, product(this.grid)).map(() => []);
      for (let offset = 0; offset < this.positions.length; offset++) {
        this.offsetsByBlock[this.blockNumber(this.blockOf(this.indexAt(offset)))].push(offset);
      }
    }
  }

  /**
   * Return the index of an element. For a count of mismatches, it is its block's first.
   * @param {number} offset
   */
  indexAt(offset) {
    if (this.positions) return unravel(this.positions[offset], this.shape);
    return this.firstIndexOf(unravel(offset, this.grid));
  }

  /** @param {number[]} index */
  blockOf(index) {
    return index.map((entry, axis) => Math.floor(entry / this.block[axis]));
  }

  /** @param {number[]} blockIndex */
  firstIndexOf(blockIndex) {
    return blockIndex.map((entry, axis) => entry * this.block[axis]);
  }

  /**
   * Return the row-major number of a block.
   * @param {number[]} blockIndex
   */
  blockNumber(blockIndex) {
    return blockIndex.reduce((number, entry, axis) => number + entry * this.gridStrides[axis], 0);
  }

  /**
   * Return the offsets of the elements that the page holds of one block.
   * @param {number[]} blockIndex
   */
  offsetsIn(blockIndex) {
    const number = this.blockNumber(blockIndex);
    return this.offsetsByBlock ? this.offsetsByBlock[number] : [number];
  }

  /**
   * Return the offset of the element at an index, or undefined if the page does not hold it.
   * @param {number[]} index
   */
  find(index) {
    const offsets = this.offsetsIn(this.blockOf(index));
    const positions = this.positions;
    if (!positions) return offsets[0];
    const position = this.positionOf(index);
    return offsets.find((offset) => positions[offset] === position);
  }

  /**
   * Return the row-major position of an index in the tensor.
   * @param {number[]} index
   */
  positionOf(index) {
    return index.reduce((position, entry, axis) => position * this.shape[axis] + entry, 0);
  }

  /** @param {number} axis */
  formatAxis(axis) {
    return this.data.names[axis] ?? `axis ${axis}`;
  }

  /**
   * Return the indices that a block spans along an axis, as "3" or as "16:32".
   * @param {number} axis
   * @param {number} blockEntry
   */
  formatSpan(axis, blockEntry) {
    const start = blockEntry * this.block[axis];
    const stop = Math.min(start + this.block[axis], this.shape[axis]);
    return stop - start === 1 ? String(start) : `${start}:${stop}`;
  }

  /**
   * Return an index with the names of its axes, as "[head 2, :, :]".
   * @param {(number | string)[]} entries
   */
  formatIndex(entries) {
    const { names } = this.data;
    const named = entries.map((entry, axis) => (names[axis] ? `${names[axis]} ${entry}` : entry));
    return `[${named.join(", ")}]`;
  }

  /** @param {number[]} blockIndex */
  formatBlock(blockIndex) {
    return this.formatIndex(blockIndex.map((entry, axis) => this.formatSpan(axis, entry)));
  }
}

/** @param {number[]} lengths */
export function product(lengths) {
  return lengths.reduce((total, length) => total * length, 1);
}

/**
 * Return a copy of an index with the entry of one axis replaced.
 * @param {number[]} index
 * @param {number} axis
 * @param {number} entry
 */
export function withEntry(index, axis, entry) {
  return index.map((old, at) => (at === axis ? entry : old));
}

/**
 * @param {number} position
 * @param {number[]} shape
 */
function unravel(position, shape) {
  const index = shape.map(() => 0);
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    index[axis] = position % shape[axis];
    position = (position - index[axis]) / shape[axis];
  }
  return index;
}
