// The key to the colours, and the notes on how the picture was made.
/** @import { Figure } from "./figure.js" */
/** @import { Layer } from "./layers.js" */
/** @import { View } from "./view.js" */
import { colorMismatch, colorMixed, COLORS, colorValue } from "./colors.js";
import { append } from "./dom.js";
import { showsMismatches } from "./layers.js";
import { isPlot } from "./layout.js";
import { formatCount, formatEnds, formatRounded, range } from "./numbers.js";

const GRADIENT_STEPS = 32;

/**
 * @param {HTMLElement} legend
 * @param {View} view
 * @param {Figure[]} figures
 */
export function writeLegend(legend, view, figures) {
  legend.replaceChildren();
  const { layers } = view.picture;
  const [values] = layers;
  if (values.type === "bool") {
    appendSwatch(legend, COLORS.zero, "False");
    appendSwatch(legend, COLORS.positive, "True");
    if (figures.some((figure) => figure.marks.has("mixed"))) appendSwatch(legend, colorMixed(0.5), "both");
  } else if (values.type === "numbers" && !view.image && !isPlot(view, values)) {
    const title = view.picture.data.sides.some((side) => side.imag) ? "magnitude" : "";
    appendGradient(legend, title, values, colorValue);
  }
  const labels = {
    below: `off the scale, down to ${formatRounded(values.scale.min)}`,
    above: `off the scale, up to ${formatRounded(values.scale.max)}`,
    nan: "nan",
    inf: "+inf",
    "-inf": "-inf",
    masked: "masked",
  };
  for (const [mark, label] of Object.entries(labels)) {
    if (figures.some((figure) => figure.marks.has(mark))) appendSwatch(legend, COLORS[mark], label);
  }
  const errors = layers.find(showsMismatches);
  if (!errors) return;
  appendSwatch(legend, COLORS.zero, "within tolerance");
  if (errors.scale.high > 0) {
    const title = errors.type === "counts" ? "mismatches in a block" : "mismatch, by its error";
    appendGradient(legend, title, errors, colorMismatch);
  } else if (figures.some((figure) => figure.marks.has("mismatch"))) {
    appendSwatch(legend, COLORS.largeMismatch, "mismatch");
  }
}

/**
 * Return the sentences that say whether, and how, the picture is reduced.
 * @param {View} view
 * @param {Figure} figure
 */
export function describeReduction(view, figure) {
  const { picture, image } = view;
  const sentences = [image?.note, picture.data.note];
  const rulers = [figure.rows, figure.columns];
  if (rulers.some((ruler) => ruler.blocksPerCell > 1)) {
    const lengths = rulers.flatMap(({ axis, blocksPerCell }) =>
      axis === null ? [] : [formatCount(blocksPerCell * picture.block[axis])],
    );
    const drawn = describeDrawnElement(view, figure.layer);
    sentences.push(`Reduced to fit: a pixel shows ${drawn} of ${lengths.join(" x ")} elements. Zoom in for more.`);
  }
  return sentences.filter(Boolean).join(" ");
}

/**
 * @param {View} view
 * @param {Layer} layer
 */
function describeDrawnElement(view, layer) {
  if (layer.type === "bool") return "the mix";
  if (layer.type === "counts") return "the worst block";
  return isPlot(view, layer) ? "the range" : "the most unusual";
}

/**
 * @param {HTMLElement} legend
 * @param {number[]} color
 * @param {string} label
 */
function appendSwatch(legend, color, label) {
  const key = append(legend, "span", "tp-key");
  append(key, "b").style.background = `rgb(${color})`;
  append(key, "span", "", label);
}

/**
 * @param {HTMLElement} legend
 * @param {string} title
 * @param {Layer} layer
 * @param {typeof colorValue} colorOf
 */
function appendGradient(legend, title, { scale }, colorOf) {
  const stops = range(0, GRADIENT_STEPS + 1).map((step) => {
    const share = step / GRADIENT_STEPS;
    return `rgb(${colorOf(scale.low * (1 - share) + scale.high * share, scale)})`;
  });
  const [low, high] = formatEnds(scale.low, scale.high);
  const key = append(legend, "span", "tp-key");
  append(key, "span", "", `${title} ${low}`.trim());
  append(key, "i").style.background = `linear-gradient(90deg, ${stops})`;
  append(key, "span", "", high);
}
