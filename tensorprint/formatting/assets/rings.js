// Choosing the marked cells that are so small and so alone that they need a ring to be seen.
import { range } from "./numbers.js";

// More rings than this, for one mark, would hide the picture.
const MAX_RINGS = 24;

/**
 * Return the row-major numbers of the cells to ring: all of a rare mark, and else the lone ones.
 * @param {(string | undefined)[]} marks of each cell, in row-major order
 * @param {number} columnCount
 */
export function chooseRingedCells(marks, columnCount) {
  /** @type {Map<string, number[]>} */
  const cellsByMark = new Map();
  marks.forEach((mark, cell) => {
    if (!mark) return;
    if (!cellsByMark.has(mark)) cellsByMark.set(mark, []);
    cellsByMark.get(mark)?.push(cell);
  });

  const steps = range(-1, 2).flatMap((down) => range(-1, 2).map((across) => [down, across]));
  /** @param {number} cell */
  function isAlone(cell) {
    return steps.every(([down, across]) => {
      const column = (cell % columnCount) + across;
      const isNeighbour = (down !== 0 || across !== 0) && column >= 0 && column < columnCount;
      return !isNeighbour || marks[cell + down * columnCount + across] !== marks[cell];
    });
  }

  return [...cellsByMark.values()].flatMap((cells) => {
    const chosen = cells.length <= MAX_RINGS ? cells : cells.filter(isAlone);
    return chosen.length <= MAX_RINGS ? chosen : [];
  });
}
