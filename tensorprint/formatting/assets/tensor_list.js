// The table of many tensors that reports/page/tensor_list.py writes: it sorts, filters and opens.
//
// Each tensor is one <tbody>, whose details wait in a <template> until it is opened.
import { append, findAll } from "./dom.js";
import { startExplorers } from "./explorer.js";
import { formatCount } from "./numbers.js";

const ROWS_IN_SIGHT = 20;
// It puts "layer.2" before "layer.10".
const NATURAL_ORDER = new Intl.Collator("en", { numeric: true });

/**
 * Bring to life every table of tensors under `parent` that is not yet so.
 * @param {ParentNode} parent
 */
export function startTensorLists(parent) {
  for (const root of findAll(parent, ".tp-list:not(.tp-live)")) {
    root.classList.add("tp-live");
    const table = /** @type {HTMLTableElement} */ (root.querySelector("table"));
    const entries = [...table.tBodies];
    addFilter(root, entries);
    addSorting(table, entries);
    for (const entry of entries.filter((entry) => entry.querySelector("template"))) {
      entry.rows[0].onclick = () => toggleDetails(entry);
      if (entry.dataset.open !== undefined) toggleDetails(entry);
    }
  }
}

/** @param {HTMLTableSectionElement} entry */
function toggleDetails(entry) {
  const [summary] = entry.rows;
  let details = entry.rows.item(1);
  if (details) {
    details.hidden = !details.hidden;
  } else {
    details = append(entry, "tr");
    const cell = append(details, "td");
    cell.colSpan = summary.cells.length;
    const template = /** @type {HTMLTemplateElement} */ (entry.querySelector("template"));
    append(cell, "div", "tp-details").append(template.content.cloneNode(true));
    startExplorers(details);
  }
  summary.querySelector("button")?.setAttribute("aria-expanded", String(!details.hidden));
}

/**
 * Add a box that keeps the rows which have all its words, and a switch for the flagged ones.
 * @param {HTMLElement} root
 * @param {HTMLTableSectionElement[]} entries
 */
function addFilter(root, entries) {
  const [controls] = findAll(root, ".tp-row");
  const box = append(append(controls, "label", "", "filter"), "input");
  box.type = "search";
  box.placeholder = "layers.*.bias";
  box.onkeydown = (event) => event.stopPropagation();
  const switchLabel = append(controls, "label");
  const onlyFlagged = append(switchLabel, "input");
  onlyFlagged.type = "checkbox";
  append(switchLabel, "span", "", root.dataset.flagLabel);
  switchLabel.hidden = !entries.some((entry) => entry.dataset.flagged !== undefined);
  // In a long table, the row that starts open could otherwise lie far out of sight.
  onlyFlagged.checked = entries.findIndex((entry) => entry.dataset.open !== undefined) >= ROWS_IN_SIGHT;
  const count = append(controls, "span", "tp-faint tp-row-count");

  const texts = entries.map((entry) => [...entry.rows[0].cells].map((cell) => cell.textContent).join("\n"));
  function applyFilter() {
    const patterns = box.value.split(/\s+/).map(compileGlob);
    entries.forEach((entry, number) => {
      const isSwitchedOff = onlyFlagged.checked && entry.dataset.flagged === undefined;
      entry.hidden = isSwitchedOff || !patterns.every((pattern) => pattern.test(texts[number]));
    });
    const shown = entries.filter((entry) => !entry.hidden);
    count.textContent = `${formatCount(shown.length)} of ${formatCount(entries.length)}`;
  }
  box.oninput = onlyFlagged.onchange = applyFilter;
  applyFilter();
}

/**
 * Return a pattern that finds a word, in which a star stands for anything.
 * @param {string} word
 */
function compileGlob(word) {
  const literals = word.split(/\*+/).map((part) => part.replace(/[^\w]/g, "\\$&"));
  return new RegExp(literals.join(".*"), "i");
}

/**
 * Let each heading sort the table: one way, the other way, and back to the first order.
 * @param {HTMLTableElement} table
 * @param {HTMLTableSectionElement[]} entries
 */
function addSorting(table, entries) {
  const headings = findAll(table, "thead th");
  headings.forEach((heading, column) => {
    // Of numbers, the largest are the ones to see first.
    const isNumeric = heading.classList.contains("tp-number");
    const orders = isNumeric ? ["descending", "ascending", "none"] : ["ascending", "descending", "none"];
    heading.onclick = () => {
      const order = orders[(orders.indexOf(heading.getAttribute("aria-sort") ?? "none") + 1) % orders.length];
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", order);
      const sorted = order === "none" ? entries : sortEntries(entries, column, order === "ascending" ? 1 : -1);
      const fragment = document.createDocumentFragment();
      for (const entry of sorted) fragment.append(entry);
      table.append(fragment);
    };
  });
}

/**
 * Return the entries sorted by one column. Those with an empty cell come last either way.
 * @param {HTMLTableSectionElement[]} entries
 * @param {number} column
 * @param {1 | -1} direction
 */
function sortEntries(entries, column, direction) {
  const keyed = entries.map((entry) => {
    const cell = entry.rows[0].cells[column];
    return { entry, text: cell.textContent ?? "", number: Number(cell.dataset.key) };
  });
  const filled = keyed.filter(({ text }) => text).sort((left, right) => {
    const byNumber = left.number - right.number;
    return direction * (Number.isNaN(byNumber) ? NATURAL_ORDER.compare(left.text, right.text) : byNumber);
  });
  return [...filled, ...keyed.filter(({ text }) => !text)].map(({ entry }) => entry);
}
