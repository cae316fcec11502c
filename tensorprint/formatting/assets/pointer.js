// What the pointer does on a figure: it reads, selects, drags and zooms.
/** @import { Cell, Figure } from "./figure.js" */

// All in CSS pixels. A press that moves further than this is a drag, and not a click.
const DRAG_DISTANCE = 4;
// A ringed cell that is smaller than this is hard to hit, so it is picked from as far away.
const SNAP_DISTANCE = 3;
// A wheel's notch is about 100, while a touchpad sends many small steps.
const WHEEL_PER_ZOOM = 50;

/**
 * Return the cell under the pointer. Moves, presses and releases all go through here, since a
 * "click" event's coordinates are rounded and could name another cell on a dense screen.
 * @param {Figure} figure
 * @param {MouseEvent} event
 * @returns {Cell}
 */
export function findCellUnder(figure, event) {
  const { rows, columns } = figure;
  const box = figure.canvas.getBoundingClientRect();
  // The browser paints the canvas at the nearest whole pixel of the screen.
  const row = rows.cellAt(event.clientY * devicePixelRatio - Math.round(box.top * devicePixelRatio));
  const column = columns.cellAt(event.clientX * devicePixelRatio - Math.round(box.left * devicePixelRatio));
  const [rowReach, columnReach] = [rows, columns].map(({ cellSize }) => SNAP_DISTANCE / cellSize);

  /** @param {Cell} cell */
  const distanceTo = (cell) => Math.max(Math.abs(cell[0] - row) / rowReach, Math.abs(cell[1] - column) / columnReach);
  const near = figure.ringedCells.filter((cell) => distanceTo(cell) < 1);
  return near.sort((left, right) => distanceTo(left) - distanceTo(right))[0] ?? [row, column];
}

/**
 * @param {Figure} figure
 * @param {(event: PointerEvent | null) => void} onPoint told where the pointer is, or null as it leaves
 */
export function listenToPointer(figure, onPoint) {
  const { canvas, view } = figure;
  /** @type {{event: PointerEvent, origin: number[], isDrag: boolean} | null} */
  let press = null;
  let wheelTravel = 0;

  /** @param {MouseEvent} event */
  const indexUnder = (event) => view.picture.indexAt(figure.readCell(findCellUnder(figure, event)).drawn[0]);

  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    press = { event, origin: [...view.origin], isDrag: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (press && view.zoomLevel > 0) {
      const [down, across] = [event.clientY - press.event.clientY, event.clientX - press.event.clientX];
      press.isDrag ||= Math.hypot(down, across) > DRAG_DISTANCE;
      if (press.isDrag) pan(figure, press.origin, down, across);
    }
    onPoint(event);
  };
  canvas.onpointerup = (event) => {
    if (press && !press.isDrag) view.select(indexUnder(event));
    press = null;
  };
  canvas.onpointercancel = () => (press = null);
  canvas.onpointerleave = () => onPoint(null);
  canvas.ondblclick = (event) => view.zoom(event.shiftKey ? -1 : 1);
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // The plain wheel scrolls the page.
    event.preventDefault();
    wheelTravel += event.deltaY;
    if (Math.abs(wheelTravel) < WHEEL_PER_ZOOM) return;
    view.zoom(wheelTravel < 0 ? 1 : -1, view.picture.blockOf(indexUnder(event)));
    wheelTravel = 0;
  };
}

/**
 * Move the picture by a number of CSS pixels from where it was at `origin`.
 * @param {Figure} figure
 * @param {number[]} origin
 * @param {number} down
 * @param {number} across
 */
function pan({ view, rows, columns }, origin, down, across) {
  const distances = [down, across];
  [rows, columns].forEach(({ axis, cellSize, blocksPerCell }, side) => {
    if (axis !== null) view.setOrigin(axis, origin[axis] - (distances[side] / cellSize) * blocksPerCell);
  });
  view.onChange();
}
