// The keys of a picture that has the focus.
/** @import { Faults } from "./faults.js" */
/** @import { View } from "./view.js" */
import { stepToFault } from "./faults.js";

export const KEYBOARD_HELP =
  "Click to select, double-click or Ctrl+wheel to zoom, drag to pan. " +
  "Keys: arrows, PageUp, PageDown, + - 0, n and p for faults, g for the index.";
// With Shift, an arrow moves by this share of what is visible.
const LONG_STEP = 1 / 8;

/**
 * Act on a key, and return whether it is one of ours.
 * @param {KeyboardEvent} event
 * @param {View} view
 * @param {Faults | undefined} faults those that n and p step through
 * @param {() => void} focusIndexBox
 */
export function handleKey(event, view, faults, focusIndexBox) {
  /**
   * @param {number | null | undefined} axis
   * @param {1 | -1} direction
   */
  function move(axis, direction) {
    if (axis === null || axis === undefined) return;
    const distance = event.shiftKey ? Math.ceil(view.countVisibleBlocks(axis) * LONG_STEP) : 1;
    view.moveSelection(axis, view.selectedBlock[axis] + direction * distance);
  }

  const sliceAxis = view.sliderAxes.at(-1) ?? view.galleryAxes.at(-1);
  /** @type {Record<string, (() => void) | undefined>} */
  const actions = {
    ArrowLeft: () => move(view.columnAxis, -1),
    ArrowRight: () => move(view.columnAxis, 1),
    ArrowUp: () => move(view.rowAxis, -1),
    ArrowDown: () => move(view.rowAxis, 1),
    PageUp: () => move(sliceAxis, -1),
    PageDown: () => move(sliceAxis, 1),
    "+": () => view.zoom(1),
    "=": () => view.zoom(1),
    "-": () => view.zoom(-1),
    0: () => view.resetZoom(),
    n: () => faults && stepToFault(view, faults, 1),
    p: () => faults && stepToFault(view, faults, -1),
    g: focusIndexBox,
  };
  const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : actions[event.key];
  action?.();
  return action !== undefined;
}
