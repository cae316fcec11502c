// From the elements of a cell to its colour. reports/show/pictures.py has the same for terminals.
/** @import { Scale } from "./data.js" */
/** @import { Layer } from "./layers.js" */
/** @import { Extremes } from "./reduce.js" */
import { FINITE, KIND_NAMES, PASSES, showsMismatches } from "./layers.js";
import { normalize } from "./numbers.js";
import { NO_ELEMENT } from "./reduce.js";

/**
 * @typedef {object} Shade
 * @property {number[]} color red, green and blue
 * @property {string} [mark] what the colour stands for, if it is one that must not be missed
 */

/** @type {Record<string, number[]>} */
export const COLORS = {
  zero: [244, 244, 240],
  negative: [33, 92, 176],
  positive: [204, 92, 8],
  nan: [224, 38, 154],
  inf: [19, 156, 70],
  "-inf": [0, 190, 200],
  masked: [150, 150, 150],
  below: [44, 40, 84],
  above: [84, 28, 0],
  smallMismatch: [240, 90, 80],
  largeMismatch: [130, 0, 24],
};
// The least strength of a colour, so that no value but zero looks like zero.
const FAINTEST = 0.08;
// A cell of a mask that has both values stays this far from the colour of either.
const MIXED_MARGIN = 0.25;
// A scale starts at zero if its values come within this share of their size of it.
const NEAR_ZERO = 0.1;

/**
 * Return the shade of a cell of a heatmap.
 * @param {Extremes} extremes
 * @returns {Shade}
 */
export function shadeCell(extremes) {
  const { layer, min, max, special } = extremes;
  if (layer.type === "bool" && special === NO_ELEMENT && min !== max) {
    return { color: colorMixed(extremes.nonzeroCount / extremes.count), mark: "mixed" };
  }
  return shadeElement(layer, extremes.drawn);
}

/**
 * @param {Layer} layer
 * @param {number} offset
 * @returns {Shade}
 */
export function shadeElement(layer, offset) {
  const kind = layer.kinds[offset];
  if (kind !== FINITE) return { color: COLORS[KIND_NAMES[kind]], mark: KIND_NAMES[kind] };
  const value = Number(layer.keys[offset]);
  if (showsMismatches(layer)) {
    if (value === PASSES) return { color: COLORS.zero };
    return { color: colorMismatch(value, layer.scale), mark: "mismatch" };
  }
  if (layer.type === "bool") return { color: value ? COLORS.positive : COLORS.zero };
  if (value < layer.scale.low) return { color: COLORS.below, mark: "below" };
  if (value > layer.scale.high) return { color: COLORS.above, mark: "above" };
  return { color: colorValue(value, layer.scale) };
}

/**
 * Return the shade of a cell of an image. Its channels all show their maximum, or all their
 * minimum, so that an edge gets no coloured fringe.
 * @param {Extremes[]} channels
 * @param {number[]} levels
 * @returns {Shade}
 */
export function shadeImageCell(channels, [black, white]) {
  const special = channels.find((channel) => channel.special !== NO_ELEMENT);
  if (special) return shadeCell(special);
  const values = chooseImageElements(channels).map((offset) => Number(channels[0].layer.keys[offset]));
  return { color: values.slice(0, 3).map((value) => 255 * normalize(value, black, white)) };
}

/**
 * Return the offset of the element that each channel of an image's cell shows.
 * @param {Extremes[]} channels
 */
export function chooseImageElements(channels) {
  const skew = channels.reduce((total, channel) => total + channel.upwardSkew, 0);
  return channels.map(({ special, min, max }) => {
    if (special !== NO_ELEMENT) return special;
    return skew >= 0 ? max : min;
  });
}

/**
 * Return the colour of a value that lies on the scale.
 * @param {number} value
 * @param {Scale} scale
 */
export function colorValue(value, { low, high }) {
  if (value === 0) return COLORS.zero;
  const largest = Math.max(-low, high);
  const smallest = Math.max(low, -high, 0);
  // The root keeps ordinary values visible beside an outlier.
  const strength = smallest <= NEAR_ZERO * largest
    ? Math.sqrt(Math.abs(value) / largest)
    : normalize(Math.abs(value), smallest, largest);
  const hue = value < 0 ? COLORS.negative : COLORS.positive;
  return blend(COLORS.zero, hue, FAINTEST + (1 - FAINTEST) * strength);
}

/**
 * Return the colour of a mask's cell that has both values, given the share that is True.
 * @param {number} share
 */
export function colorMixed(share) {
  return blend(COLORS.zero, COLORS.positive, MIXED_MARGIN + (1 - 2 * MIXED_MARGIN) * share);
}

/**
 * Return the colour of a mismatch. Even the smallest stands out from what passes.
 * @param {number} error
 * @param {Scale} scale
 */
export function colorMismatch(error, { high }) {
  return blend(COLORS.smallMismatch, COLORS.largeMismatch, Math.sqrt(normalize(error, 0, high)));
}

/**
 * Return the colour of the ring around a cell with this mark.
 * @param {string} mark
 */
export function colorRing(mark) {
  if (mark === "mismatch") return COLORS.smallMismatch;
  return mark === "mixed" ? COLORS.negative : COLORS[mark];
}

/**
 * @param {number[]} from
 * @param {number[]} to
 * @param {number} share
 */
function blend(from, to, share) {
  return from.map((level, channel) => Math.round(level + share * (to[channel] - level)));
}
