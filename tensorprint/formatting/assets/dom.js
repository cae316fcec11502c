// Building elements. Text is only ever set as text, so a tensor's name cannot act on the page.

/**
 * Append a new element to `parent`, and return it.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Element} parent
 * @param {Tag} tag
 */
export function append(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  element.textContent = text;
  return element;
}

/**
 * Append a button whose tooltip and accessible name are `description`.
 * @param {Element} parent
 * @param {string} text
 * @param {string} description
 * @param {() => void} onClick
 */
export function appendButton(parent, text, description, onClick) {
  const button = append(parent, "button", "", text);
  button.type = "button";
  button.title = description;
  button.setAttribute("aria-label", description);
  button.onclick = onClick;
  return button;
}

/**
 * Return the descendants that match a selector.
 * @param {ParentNode} parent
 * @param {string} selector
 */
export function findAll(parent, selector) {
  return /** @type {HTMLElement[]} */ ([...parent.querySelectorAll(selector)]);
}
