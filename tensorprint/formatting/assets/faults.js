// The NaNs, infinities and mismatches of a picture, and the steps from one to the next.
/** @import { Picture } from "./picture.js" */
/** @import { View } from "./view.js" */
import { NAN, NEGATIVE_INF, PASSES, POSITIVE_INF, showsMismatches } from "./layers.js";

/**
 * @typedef {object} Faults The elements of one kind, in row-major order.
 * @property {string} name
 * @property {number[]} offsets of those that the page holds
 * @property {number} total in the whole tensor
 */

/**
 * Return the kinds of fault that a picture has, the most telling first.
 * @param {Picture} picture
 * @returns {Faults[]}
 */
export function listFaults({ layers, data }) {
  const errors = layers.find(showsMismatches);
  /** @param {number[]} kinds */
  const hasKind = (kinds) => (/** @type {number} */ offset) =>
    layers.some((layer) => kinds.includes(layer.kinds[offset]));
  const tests = {
    mismatch: (/** @type {number} */ offset) => errors?.keys[offset] !== PASSES,
    nan: hasKind([NAN]),
    inf: hasKind([POSITIVE_INF, NEGATIVE_INF]),
  };
  const faults = Object.entries(tests).map(([name, isFault]) => {
    const total = data.totals[name] ?? 0;
    const offsets = [];
    for (let offset = 0; total > 0 && offset < layers[0].keys.length; offset++) {
      if (isFault(offset)) offsets.push(offset);
    }
    return { name, offsets, total };
  });
  return faults.filter(({ offsets }) => offsets.length > 0);
}

/**
 * Select the next or the previous fault, in any slice. After the last comes the first.
 * @param {View} view
 * @param {Faults} faults
 * @param {1 | -1} direction
 */
export function stepToFault(view, faults, direction) {
  const { before, isOnFault } = locateSelection(view, faults);
  const target = direction > 0 ? before + Number(isOnFault) : before - 1;
  const count = faults.offsets.length;
  view.select(view.picture.indexAt(faults.offsets[(target + count) % count]));
}

/**
 * Return how many faults come before the selection, and whether the selection is one of them.
 * @param {View} view
 * @param {Faults} faults
 */
export function locateSelection({ picture, selected }, { offsets }) {
  const selectedOffset = picture.find(selected);
  const position = picture.positionOf(selectedOffset === undefined ? selected : picture.indexAt(selectedOffset));
  let [low, high] = [0, offsets.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (picture.positionOf(picture.indexAt(offsets[middle])) < position) low = middle + 1;
    else high = middle;
  }
  return { before: low, isOnFault: low < offsets.length && offsets[low] === selectedOffset };
}
