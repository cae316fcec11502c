// Putting together the controls, the figures and the tables of one picture.
import { appendFaultButtons, appendIndexBox, appendSlider, appendZoomButtons } from "./controls.js";
import { append, appendButton, findAll } from "./dom.js";
import { listFaults } from "./faults.js";
import { Figure } from "./figure.js";
import { handleKey, KEYBOARD_HELP } from "./keyboard.js";
import { countMapsPerLine } from "./layout.js";
import { describeReduction, writeLegend } from "./legend.js";
import { Picture } from "./picture.js";
import { findCellUnder, listenToPointer } from "./pointer.js";
import { describeCell, showReadout } from "./readout.js";
import { describeSelection, writeNeighbours } from "./selection.js";
import { View } from "./view.js";

// For a picture that is not yet in the page's layout. It is drawn again once it has a width.
const ASSUMED_WIDTH = 640;

/**
 * Draw every picture under `parent` that is not yet drawn.
 * @param {ParentNode} parent
 */
export function startExplorers(parent) {
  for (const root of findAll(parent, ".tp-view[data-tp]:empty")) new Explorer(root);
}

class Explorer {
  /** @param {HTMLElement} root */
  constructor(root) {
    const picture = new Picture(JSON.parse(root.dataset.tp ?? ""));
    this.root = root;
    this.faults = listFaults(picture);
    this.view = new View(picture, picture.data.image?.isDefault ?? false, picture.data.start);
    this.controls = append(root, "div", "tp-row");
    this.help = append(root, "div", "tp-help", KEYBOARD_HELP);
    this.help.hidden = true;
    this.gallery = append(root, "div", "tp-gallery");
    this.legend = append(root, "div", "tp-row tp-legend");
    this.note = append(root, "div", "tp-note");
    this.status = append(root, "div", "tp-status");
    this.neighbours = append(root, "div", "tp-tables tp-around");
    this.readout = append(root, "div", "tp-readout");
    this.readout.hidden = true;
    this.status.setAttribute("aria-live", "polite");
    this.gallery.tabIndex = 0;

    /** @type {Figure[]} */
    this.figures = [];
    /** @type {(() => void)[]} */
    this.controlUpdates = [];
    /** @type {{figure: Figure, event: PointerEvent} | null} */
    this.pointer = null;
    this.layoutKey = "";
    this.keyedFaults = this.faults.at(0);

    root.onkeydown = (event) => this.onKey(event);
    this.useView(this.view);
    new ResizeObserver(() => requestAnimationFrame(() => this.layOut())).observe(root);
    // Moving the window to another screen changes the size of a pixel, and not that of the root.
    matchMedia(`(resolution: ${devicePixelRatio}dppx)`).onchange = () => this.layOut();
  }

  /** @param {View} view */
  useView(view) {
    this.view = view;
    view.onChange = () => this.update();
    this.buildControls();
    this.layoutKey = "";
    this.layOut();
  }

  buildControls() {
    const { controls, view } = this;
    controls.replaceChildren();
    this.controlUpdates = [
      appendZoomButtons(controls, view),
      appendIndexBox(controls, view),
      ...view.sliderAxes.map((axis) => appendSlider(controls, view, axis, this.faults.at(0))),
    ];
    for (const faults of this.faults) {
      const holder = append(controls, "span");
      holder.onclick = () => (this.keyedFaults = faults);
      this.controlUpdates.push(appendFaultButtons(holder, view, faults));
    }
    if (view.picture.data.image) {
      const label = view.image ? "Show as heatmaps" : "Show as an image";
      appendButton(controls, label, label, () => {
        this.useView(new View(view.picture, !view.image, view.selected));
        this.gallery.focus({ preventScroll: true });
      });
    }
    appendButton(controls, "?", "Help", () => (this.help.hidden = !this.help.hidden));
  }

  /** Make the figures anew, if the width or the size of a pixel has changed. */
  layOut() {
    const { view, gallery } = this;
    const width = this.root.clientWidth || ASSUMED_WIDTH;
    const key = `${width} ${devicePixelRatio}`;
    if (key === this.layoutKey) return;
    this.layoutKey = key;
    this.pointer = null;
    gallery.replaceChildren();
    gallery.style.gridTemplateColumns = `repeat(${countMapsPerLine(view, width)}, max-content)`;
    this.figures = view.listSlices().flatMap(() =>
      view.picture.layers.map((layer) => new Figure(gallery, view, layer, width)),
    );
    for (const figure of this.figures) {
      listenToPointer(figure, (event) => {
        this.pointer = event && { figure, event };
        this.updateReadout();
      });
    }
    this.update();
  }

  update() {
    const { view, figures } = this;
    const slices = view.listSlices();
    figures.forEach((figure, number) => figure.show(slices[Math.floor(number / view.picture.layers.length)]));
    for (const updateControl of this.controlUpdates) updateControl();
    writeLegend(this.legend, view, figures);
    this.note.textContent = describeReduction(view, figures[0]);
    this.status.textContent = describeSelection(view);
    // At first, the report's own table already shows the selection.
    if (view.hasMoved) writeNeighbours(this.neighbours, view);
    this.updateReadout();
  }

  updateReadout() {
    const { picture } = this.view;
    let pointedBlock = null;
    this.readout.hidden = true;
    if (this.pointer) {
      const { figure, event } = this.pointer;
      const cell = findCellUnder(figure, event);
      showReadout(this.readout, this.root, event, describeCell(figure, cell));
      pointedBlock = picture.blockOf(picture.indexAt(figure.readCell(cell).drawn[0]));
    }
    for (const figure of this.figures) figure.moveBox(figure.pointerBox, pointedBlock);
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (event.target instanceof HTMLInputElement) {
      if (event.key === "Escape") this.gallery.focus();
      event.stopPropagation(); // A notebook would take the key for one of its commands.
      return;
    }
    const focusIndexBox = () => {
      const box = /** @type {HTMLInputElement} */ (this.controls.querySelector(".tp-index"));
      box.focus();
      box.select();
    };
    if (handleKey(event, this.view, this.keyedFaults, focusIndexBox)) {
      event.preventDefault();
      event.stopPropagation();
    }
  }
}
