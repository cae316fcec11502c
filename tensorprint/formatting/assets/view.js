// What the reader is looking at: the selected element, the slices, and the zoom.
/** @import { Picture } from "./picture.js" */
import { clamp, range } from "./numbers.js";
import { withEntry } from "./picture.js";
import { Extremes } from "./reduce.js";
import { Ruler } from "./ruler.js";

// Slices lie side by side while they make at most this many maps. Other axes get sliders.
const MAX_MAPS = 16;
// Zooming stops at this many blocks a side.
const MIN_VISIBLE_BLOCKS = 8;

export class View {
  /**
   * @param {Picture} picture
   * @param {boolean} isImage
   * @param {number[]} selected an index, which the page need not hold if it is reduced
   */
  constructor(picture, isImage, selected) {
    this.picture = picture;
    this.image = (isImage && picture.data.image) || null;
    this.plane = this.image ? this.image.plane : picture.data.plane;
    this.rowAxis = this.plane.length === 2 ? this.plane[0] : null;
    this.columnAxis = this.plane[this.plane.length - 1];
    this.selected = selected;
    this.hasMoved = false; // whether the reader has selected anything yet
    this.zoomLevel = 0;
    this.origin = picture.grid.map(() => 0); // the first visible block along each axis of the plane
    this.onChange = () => {};

    /** @type {number[]} */
    this.galleryAxes = [];
    /** @type {number[]} */
    this.sliderAxes = [];
    let maps = picture.layers.length;
    for (const axis of range(0, picture.grid.length).reverse()) {
      const length = picture.grid[axis];
      if (length === 1 || this.plane.includes(axis) || axis === this.image?.channelAxis) continue;
      if (maps * length <= MAX_MAPS) {
        this.galleryAxes.unshift(axis);
        maps *= length;
      } else {
        this.sliderAxes.unshift(axis);
      }
    }
  }

  get selectedBlock() {
    return this.picture.blockOf(this.selected);
  }

  /** Return a block index for each slice that is shown. */
  listSlices() {
    let slices = [this.selectedBlock];
    for (const axis of this.galleryAxes) {
      const entries = range(0, this.picture.grid[axis]);
      slices = slices.flatMap((slice) => entries.map((entry) => withEntry(slice, axis, entry)));
    }
    return slices;
  }

  /** @param {number} axis */
  countVisibleBlocks(axis) {
    const length = this.picture.grid[axis];
    return Math.max(Math.ceil(length / 2 ** this.zoomLevel), Math.min(length, MIN_VISIBLE_BLOCKS));
  }

  /**
   * @param {number | null} axis
   * @param {number} pixels
   */
  makeRuler(axis, pixels) {
    if (axis === null) return new Ruler(null, 0, 1, pixels);
    return new Ruler(axis, this.origin[axis], this.countVisibleBlocks(axis), pixels);
  }

  /**
   * Select an index, and bring it into view.
   * @param {number[]} index
   */
  select(index) {
    this.selected = index;
    this.hasMoved = true;
    for (const axis of this.plane) {
      const entry = this.selectedBlock[axis];
      const visible = this.countVisibleBlocks(axis);
      const isVisible = entry >= this.origin[axis] && entry < this.origin[axis] + visible;
      if (!isVisible) this.setOrigin(axis, entry - visible / 2);
    }
    this.onChange();
  }

  /**
   * Move the selection to another block along an axis, and there to the element that is drawn.
   * @param {number} axis
   * @param {number} blockEntry
   */
  moveSelection(axis, blockEntry) {
    const { picture } = this;
    const entry = clamp(blockEntry, 0, picture.grid[axis] - 1);
    const extremes = new Extremes(picture.layers[picture.layers.length - 1]);
    picture.offsetsIn(withEntry(this.selectedBlock, axis, entry)).forEach((at) => extremes.add(at));
    this.select(picture.indexAt(extremes.drawn));
  }

  /**
   * Zoom in or out by a factor of two, keeping one block where it is on the screen.
   * @param {1 | -1} direction
   * @param {number[]} anchor a block index
   */
  zoom(direction, anchor = this.selectedBlock) {
    const before = this.plane.map((axis) => this.countVisibleBlocks(axis));
    if (direction > 0 && Math.max(...before) <= MIN_VISIBLE_BLOCKS) return;
    this.zoomLevel = Math.max(this.zoomLevel + direction, 0);
    this.plane.forEach((axis, side) => {
      const share = clamp((anchor[axis] + 0.5 - this.origin[axis]) / before[side], 0, 1);
      const visible = this.countVisibleBlocks(axis);
      this.setOrigin(axis, anchor[axis] - Math.min(Math.floor(share * visible), visible - 1));
    });
    this.onChange();
  }

  resetZoom() {
    this.zoomLevel = 0;
    this.origin.fill(0);
    this.onChange();
  }

  /**
   * Set the first visible block along an axis, as near as the tensor's ends allow.
   * @param {number} axis
   * @param {number} blockEntry
   */
  setOrigin(axis, blockEntry) {
    const last = this.picture.grid[axis] - this.countVisibleBlocks(axis);
    this.origin[axis] = clamp(Math.round(blockEntry), 0, last);
  }
}
