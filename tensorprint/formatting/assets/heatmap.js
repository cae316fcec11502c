// Painting a heatmap or an image, one screen pixel at a time.
/** @import { Shade } from "./colors.js" */
/** @import { Ruler } from "./ruler.js" */

// Grid lines that are closer than this many pixels would hide the picture.
const MIN_TILE_PIXELS = 4;

/**
 * Paint every cell, and return the mark of each, in row-major order.
 * @param {CanvasRenderingContext2D} context
 * @param {Ruler} rows
 * @param {Ruler} columns
 * @param {(row: number, column: number) => Shade} shadeAt
 */
export function paintHeatmap(context, rows, columns, shadeAt) {
  const image = new ImageData(columns.pixels, rows.pixels);
  const bytes = image.data.fill(255);
  const lineBytes = 4 * columns.pixels;
  const marks = [];
  for (let row = 0; row < rows.cells; row++) {
    const lineStart = rows.pixelOf(row) * lineBytes;
    for (let column = 0; column < columns.cells; column++) {
      const { color, mark } = shadeAt(row, column);
      marks.push(mark);
      for (let x = columns.pixelOf(column); x < columns.pixelOf(column + 1); x++) {
        bytes.set(color, lineStart + 4 * x);
      }
    }
    for (let y = rows.pixelOf(row) + 1; y < rows.pixelOf(row + 1); y++) {
      bytes.copyWithin(y * lineBytes, lineStart, lineStart + lineBytes);
    }
  }
  context.putImageData(image, 0, 0);
  return marks;
}

/**
 * Return the pixels, along one side, at which a tile of `tileLength` elements starts.
 * @param {Ruler} ruler
 * @param {number} tileLength
 * @param {number} blockLength
 */
export function findTileEdges(ruler, tileLength, blockLength) {
  const tileCells = tileLength / blockLength / ruler.blocksPerCell;
  if (tileCells * ruler.cellSize < MIN_TILE_PIXELS) return [];
  const edges = [];
  const firstTile = Math.floor((ruler.start * blockLength) / tileLength) + 1;
  for (let tile = firstTile; tile * tileLength < ruler.stop * blockLength; tile++) {
    edges.push(ruler.pixelOf(tile * tileCells - ruler.start / ruler.blocksPerCell));
  }
  return edges;
}
