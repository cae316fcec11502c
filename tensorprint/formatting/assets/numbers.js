// Small helpers for numbers, and their text.

/**
 * Return the integers from `start` up to, but not including, `stop`.
 * @param {number} start
 * @param {number} stop
 */
export function range(start, stop) {
  return Array.from({ length: stop - start }, (_, step) => start + step);
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/**
 * Return where a value lies from `low` (0) to `high` (1). It is 1 if those are equal.
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function normalize(value, low, high) {
  if (low === high) return 1;
  if (Number.isFinite(high - low)) return (value - low) / (high - low);
  return (value / 2 - low / 2) / (high / 2 - low / 2);
}

/**
 * Return the fewest digits that read back as exactly this value.
 * @param {number | bigint} value
 * @param {boolean} isFloat32 whether it is to be read back as a float32
 */
export function formatExactly(value, isFloat32) {
  if (typeof value === "bigint") return String(value);
  if (Number.isNaN(value)) return "nan";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  if (Object.is(value, -0)) return "-0";
  if (!isFloat32) return String(value);
  const roundings = range(1, 10).map((digits) => Number(value.toPrecision(digits)));
  return String(roundings.find((rounded) => Math.fround(rounded) === value));
}

/**
 * Return a value rounded to a number of significant digits.
 * @param {number} value
 */
export function formatRounded(value, digits = 3) {
  const rounded = Number(value.toPrecision(digits));
  const shown = Number.isFinite(rounded) ? rounded : value;
  const isPlain = shown === 0 || (Math.abs(shown) >= 1e-4 && Math.abs(shown) < 10 ** (digits + 3));
  return isPlain ? String(shown) : shown.toExponential();
}

/**
 * Return the two ends of a range, with enough digits to show its length.
 * @param {number} low
 * @param {number} high
 */
export function formatEnds(low, high) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  const sharedDigits = low === high ? 0 : Math.floor(Math.log10(size / (high - low)));
  const digits = clamp(3 + sharedDigits, 3, 17);
  return [formatRounded(low, digits), formatRounded(high, digits)];
}

/** @param {number} count */
export function formatCount(count) {
  return count.toLocaleString("en-US").replaceAll(",", "'");
}
