// The data that reports/page/explorer.py writes for one picture, and the decoding of its arrays.

/**
 * @typedef {object} EncodedArray
 * @property {string} type NumPy's code for it, such as "f4"; or "bf16", or "bits"
 * @property {number} size
 * @property {string} base64
 *
 * @typedef {object} Side One tensor's values.
 * @property {EncodedArray} real
 * @property {EncodedArray} [imag]
 * @property {EncodedArray} [mask] set where a masked array hides the element
 * @property {string[]} [texts] the digits of values that float64 cannot hold
 *
 * @typedef {object} Scale As ColorScale in summary/color_scale.py.
 * @property {number} low
 * @property {number} high
 * @property {number} median
 * @property {number} min
 * @property {number} max
 *
 * @typedef {object} ImageLayout
 * @property {number} channelAxis
 * @property {number[]} plane
 * @property {number[]} levels the values that are drawn as black and as white
 * @property {string} note
 * @property {boolean} isDefault whether the view opens as an image
 *
 * @typedef {object} PictureData
 * @property {number[]} shape
 * @property {number[]} block all ones if the page holds every element
 * @property {(string | null)[]} names of the axes
 * @property {number[]} plane the axes of the rows, if there are any, and of the columns
 * @property {number[]} start the index that is selected at first
 * @property {number[] | null} tile the rows and columns between grid lines
 * @property {Record<string, number>} totals how many NaNs, infs and mismatches the tensor has
 * @property {Side[]} sides one tensor, or actual and expected; none beside `counts`
 * @property {Scale} [scale]
 * @property {EncodedArray} [positions] row-major, of the elements that a reduced picture keeps
 * @property {EncodedArray} [mismatches]
 * @property {EncodedArray} [counts] the mismatches in each block, if no values were kept
 * @property {ImageLayout} [image]
 * @property {string} [note]
 *
 * @typedef {ArrayLike<number> | ArrayLike<bigint>} Values
 */

/** @type {Record<string, new (buffer: ArrayBuffer) => Values>} */
const ARRAY_TYPES = {
  u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, u8: BigUint64Array,
  i1: Int8Array, i2: Int16Array, i4: Int32Array, i8: BigInt64Array,
  f4: Float32Array, f8: Float64Array,
};

/**
 * Return the values of an array. Narrow floats are widened to float32, which is exact.
 * @param {EncodedArray} encoded
 * @returns {Values}
 */
export function decodeArray({ type, size, base64 }) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length).map((_, at) => characters.charCodeAt(at));
  if (type === "bits") return new Uint8Array(size).map((_, at) => (bytes[at >> 3] >> (at & 7)) & 1);
  if (type === "f2") return Float32Array.from(new Uint16Array(bytes.buffer), decodeFloat16);
  if (type === "bf16") {
    return new Float32Array(Uint32Array.from(new Uint16Array(bytes.buffer), (code) => code << 16).buffer);
  }
  return new ARRAY_TYPES[type](bytes.buffer);
}

/**
 * Return the values of an array that is known to hold no 64-bit integers.
 * @param {EncodedArray} encoded
 */
export function decodeNumbers(encoded) {
  return /** @type {ArrayLike<number>} */ (decodeArray(encoded));
}

/** @param {number} code */
function decodeFloat16(code) {
  const sign = code >> 15 ? -1 : 1;
  const exponent = (code >> 10) & 31;
  const fraction = code & 1023;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  if (exponent === 0) return sign * fraction * 2 ** -24;
  return sign * (1024 + fraction) * 2 ** (exponent - 25);
}
