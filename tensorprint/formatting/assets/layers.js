// The layers of a picture: a tensor's values; or actual, expected, and their mismatches.
/** @import { PictureData, Scale, Side, Values } from "./data.js" */
import { decodeArray, decodeNumbers } from "./data.js";
import { formatCount, formatExactly, formatRounded } from "./numbers.js";

// The kinds of element. Of several under one pixel, the highest kind is drawn.
export const FINITE = 0, MASKED = 1, NEGATIVE_INF = 2, POSITIVE_INF = 3, NAN = 4;
export const KIND_NAMES = ["finite", "masked", "-inf", "inf", "nan"];
// The key, in a layer of errors, of an element that is within the tolerance.
export const PASSES = -1;

/**
 * @typedef {object} Layer Its arrays have an entry for each element that the page holds.
 * @property {string} title
 * @property {"numbers" | "bool" | "errors" | "counts"} type
 * @property {Values} keys what is drawn: the values, or the magnitudes of complex ones
 * @property {Uint8Array} kinds
 * @property {Scale} scale
 * @property {(offset: number) => string} format returns the text of one element
 *
 * @typedef {Layer & {real: Values, imag: ArrayLike<number> | null}} ValueLayer
 */

/**
 * @param {PictureData} data
 * @returns {Layer[]}
 */
export function decodeLayers(data) {
  if (data.counts) return [makeCountLayer(decodeNumbers(data.counts))];
  const scale = /** @type {Scale} */ (data.scale);
  // Beside another type, the shortest digits of a float32 could read the same as a different value.
  const isFloat32 = data.sides.every((side) => ["f4", "f2", "bf16"].includes(side.real.type));
  if (data.sides.length === 1) return [makeValueLayer("", data.sides[0], scale, isFloat32)];
  const actual = makeValueLayer("actual", data.sides[0], scale, isFloat32);
  const expected = makeValueLayer("expected", data.sides[1], scale, isFloat32);
  const mismatches = data.mismatches ? decodeNumbers(data.mismatches) : [];
  return [actual, expected, makeErrorLayer(actual, expected, mismatches)];
}

/**
 * Return whether a layer shows mismatches, and not a tensor's values.
 * @param {Layer} layer
 */
export function showsMismatches(layer) {
  return layer.type === "errors" || layer.type === "counts";
}

/**
 * @param {string} title
 * @param {Side} side
 * @param {Scale} scale
 * @param {boolean} isFloat32
 * @returns {ValueLayer}
 */
function makeValueLayer(title, side, scale, isFloat32) {
  const real = decodeArray(side.real);
  const imag = side.imag ? decodeNumbers(side.imag) : null;
  const mask = side.mask ? decodeNumbers(side.mask) : null;
  const type = side.real.type === "bits" ? "bool" : "numbers";
  const keys = imag ? Float64Array.from(imag, (part, at) => magnitude(Number(real[at]), part)) : real;
  const kinds = new Uint8Array(keys.length).map((_, at) => (mask?.[at] ? MASKED : kindOf(keys[at])));

  /** @param {number} offset */
  function format(offset) {
    if (kinds[offset] === MASKED) return "masked";
    if (side.texts) return side.texts[offset];
    if (type === "bool") return real[offset] ? "True" : "False";
    const realText = formatExactly(real[offset], isFloat32);
    if (!imag) return realText;
    const imagText = formatExactly(imag[offset], isFloat32);
    return `${realText}${imagText.startsWith("-") ? "" : "+"}${imagText}j`;
  }
  return { title, type, keys, kinds, scale, format, real, imag };
}

/**
 * Return the layer that marks what the comparison's own rule found outside the tolerance.
 * @param {ValueLayer} actual
 * @param {ValueLayer} expected
 * @param {ArrayLike<number>} mismatches
 * @returns {Layer}
 */
function makeErrorLayer(actual, expected, mismatches) {
  /** @param {number} offset */
  function computeError(offset) {
    if (actual.kinds[offset] !== FINITE || expected.kinds[offset] !== FINITE) return 0;
    const realError = subtractExactly(actual.real[offset], expected.real[offset]);
    const imagError = (actual.imag?.[offset] ?? 0) - (expected.imag?.[offset] ?? 0);
    return Math.hypot(realError, imagError);
  }

  /** @param {number} offset */
  function format(offset) {
    const verdict = mismatches[offset] ? "mismatch" : "ok";
    const error = computeError(offset);
    return error > 0 && error < Infinity ? `error ${formatRounded(error, 6)}, ${verdict}` : verdict;
  }

  const keys = new Float64Array(actual.keys.length).fill(PASSES);
  const kinds = new Uint8Array(keys.length);
  for (let offset = 0; offset < mismatches.length; offset++) {
    if (!mismatches[offset]) continue;
    keys[offset] = Math.min(computeError(offset), Number.MAX_VALUE);
    const kind = Math.max(actual.kinds[offset], expected.kinds[offset]);
    kinds[offset] = kind === MASKED ? FINITE : kind;
  }
  return { title: "error", type: "errors", keys, kinds, scale: fitMismatchScale(keys), format };
}

/**
 * @param {ArrayLike<number>} counts
 * @returns {Layer}
 */
function makeCountLayer(counts) {
  const keys = Float64Array.from(counts, (count) => count || PASSES);
  return {
    title: "mismatches",
    type: "counts",
    keys,
    kinds: new Uint8Array(keys.length),
    scale: fitMismatchScale(keys),
    format: (offset) => formatCount(counts[offset]),
  };
}

/**
 * Return a scale whose median is PASSES, so that a pixel shows its largest mismatch.
 * @param {Float64Array} keys
 * @returns {Scale}
 */
function fitMismatchScale(keys) {
  const high = keys.reduce((largest, key) => Math.max(largest, key), 0);
  return { low: 0, high, median: PASSES, min: 0, max: high };
}

/** @param {number | bigint} value */
function kindOf(value) {
  if (typeof value === "bigint" || Number.isFinite(value)) return FINITE;
  if (Number.isNaN(value)) return NAN;
  return value > 0 ? POSITIVE_INF : NEGATIVE_INF;
}

/**
 * Return the magnitude of a complex number, which is NaN if either part is.
 * @param {number} real
 * @param {number} imag
 */
function magnitude(real, imag) {
  return Number.isNaN(real) || Number.isNaN(imag) ? NaN : Math.hypot(real, imag);
}

/**
 * Return the difference of two finite values, without first rounding 64-bit integers to float64.
 * @param {number | bigint} left
 * @param {number | bigint} right
 */
function subtractExactly(left, right) {
  const hasBigInt = typeof left === "bigint" || typeof right === "bigint";
  if (hasBigInt && Number.isInteger(Number(left)) && Number.isInteger(Number(right))) {
    return Number(BigInt(left) - BigInt(right));
  }
  return Number(left) - Number(right);
}
