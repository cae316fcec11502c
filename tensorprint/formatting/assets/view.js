// Draws each .tp-view from its data, which reports/explorer.py writes. Text goes in as text only.
(() => {
  const NEGATIVE = [33, 92, 176], ZERO = [244, 244, 240], POSITIVE = [204, 92, 8];
  const NAN = [224, 38, 154], INF = [19, 156, 70];
  const MOST_MAPS = 24, MOST_RINGS = 64, AROUND = 7;
  const TYPES = {
    u1: Uint8Array, i1: Int8Array, u2: Uint16Array, i2: Int16Array, u4: Uint32Array, i4: Int32Array,
    u8: BigUint64Array, i8: BigInt64Array, f4: Float32Array, f8: Float64Array,
  };
  const range = (from, to) => Array.from({ length: to - from }, (_, n) => from + n);
  const decoded = ({ type, data }) =>
    new TYPES[type](Uint8Array.from(atob(data), (char) => char.charCodeAt(0)).buffer);

  function add(parent, tag, className, text) {
    const made = parent.appendChild(document.createElement(tag));
    if (className) made.className = className;
    if (text !== undefined) made.textContent = text;
    return made;
  }

  // The fewest digits that read back as the value.
  function spelled(value, type) {
    if (typeof value === "bigint") return String(value);
    if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
    if (Object.is(value, -0)) return "-0";
    const digits = type === "f4" && range(1, 10).find((n) => Math.fround(value.toPrecision(n)) === value);
    return String(digits ? Number(value.toPrecision(digits)) : value);
  }

  // The root keeps ordinary values visible beside an outlier, and the floor any that is not zero.
  function colour(value, scale) {
    if (!Number.isFinite(value)) return Number.isNaN(value) ? NAN : INF;
    const strength = value ? Math.max(Math.sqrt(Math.abs(value) / scale), 0.08) : 0;
    return (value < 0 ? NEGATIVE : POSITIVE).map((end, n) => ZERO[n] + strength * (end - ZERO[n]));
  }

  function errors(actual, expected) {
    return Float64Array.from(range(0, actual.length), (n) => {
      const a = actual[n], e = expected[n];
      if (a == e || (a != a && e != e)) return 0;
      return Math.abs(typeof a === typeof e ? Number(a - e) : Number(a) - Number(e));
    });
  }

  function draw(root) {
    const { shape, block, names, plane, channel, start, tile, ...data } = JSON.parse(root.dataset.tp);
    const cells = shape.map((length, axis) => Math.ceil(length / block[axis]));
    const panels = data.panels.map((each) => ({ ...each, values: decoded(each) }));
    const positions = data.positions && decoded(data.positions);
    const hidden = data.hidden && decoded(data.hidden);
    if (panels.length === 2) {
      panels.push({ title: "error", type: "f8", values: errors(panels[0].values, panels[1].values) });
    }
    for (const panel of panels) {
      panel.low = panel.high = 0;
      for (const each of panel.values) {
        if (!Number.isFinite(Number(each))) panel[each != each ? "nan" : "inf"] = true;
        else [panel.low, panel.high] = [Math.min(panel.low, Number(each)), Math.max(panel.high, Number(each))];
      }
    }
    const sides = panels.slice(0, 2), shared = {
      low: Math.min(...sides.map((each) => each.low)), high: Math.max(...sides.map((each) => each.high)),
      nan: sides.some((each) => each.nan), inf: sides.some((each) => each.inf),
    };
    sides.forEach((each) => Object.assign(each, shared));

    const [rowAxis, columnAxis] = plane.length === 2 ? plane : [null, plane[0]];
    const rows = rowAxis === null ? 1 : cells[rowAxis], columns = cells[columnAxis];
    const outer = range(0, shape.length).filter((axis) => !plane.includes(axis) && axis !== channel);
    const laidOut = [], slid = [];
    let maps = panels.length;
    for (const axis of outer.filter((each) => cells[each] > 1).reverse()) {
      const fits = maps * cells[axis] <= MOST_MAPS / (panels.length > 1 ? 2 : 1);
      (fits ? laidOut : slid).unshift(axis);
      if (fits) maps *= cells[axis];
    }
    const chosen = start.map((index, axis) => Math.floor(index / block[axis]));
    const offset = (cell) => cell.reduce((flat, index, axis) => flat * cells[axis] + index, 0);
    const within = (slice, row, column) =>
      slice.map((index, axis) => (axis === rowAxis ? row : axis === columnAxis ? column : index));
    const span = (axis, cell) => block[axis] === 1 ? String(cell)
      : `${cell * block[axis]}:${Math.min((cell + 1) * block[axis], shape[axis])}`;
    const name = (axis) => names[axis] ?? `axis ${axis}`;
    const channels = (cell) => channel === null ? [cell]
      : range(0, cells[channel]).map((n) => cell.map((index, axis) => (axis === channel ? n : index)));
    const valueText = (panel, cell) => channels(cell).map(offset).map((at) =>
      hidden?.[at] ? "--" : panel.type === "u1" && data.bool ? String(Boolean(panel.values[at]))
        : spelled(panel.values[at], panel.type)).join(" ");

    function indexText(cell) {
      let flat = positions && Number(positions[offset(cell)]);
      const entries = cell.map((index, axis) => (axis === channel ? ":" : span(axis, index)));
      for (let axis = shape.length - 1; positions && axis >= 0; axis--) {
        [entries[axis], flat] = [flat % shape[axis], Math.floor(flat / shape[axis])];
      }
      return `[${entries.map((entry, axis) => (names[axis] ? `${names[axis]} ${entry}` : entry)).join(", ")}]`;
    }

    const controls = add(root, "div", "tp-row"), gallery = add(root, "div"), bars = add(root, "div", "tp-row");
    const readout = add(root, "div", "tp-readout"), tables = add(root, "div", "tp-tables tp-around");
    const hint = () => add(readout, "span", "tp-faint", "Point for a value; click for the table around it.");
    hint();
    if (data.note) root.insertBefore(add(root, "div", "tp-faint", data.note), readout);

    for (const axis of slid) {
      const label = add(controls, "label", "", name(axis)), input = add(label, "input");
      const shown = add(label, "span", "", span(axis, chosen[axis]));
      Object.assign(input, { type: "range", min: 0, max: cells[axis] - 1, value: chosen[axis] });
      input.oninput = () => {
        chosen[axis] = Number(input.value);
        shown.textContent = span(axis, chosen[axis]);
        redraw();
      };
    }
    for (const panel of panels.filter((_, n) => n !== 1 && channel === null)) {
      const { low, high } = panel, scale = Math.max(-low, high) || 1, bar = add(bars, "span", "tp-bar");
      const stops = range(0, 33).map((n) => `rgb(${colour(low * (1 - n / 32) + high * (n / 32), scale)})`);
      add(bar, "span", "", `${panel.title === "error" ? "error " : ""}${Number(low.toPrecision(3))}`);
      add(bar, "i").style.background = `linear-gradient(90deg, ${stops})`;
      add(bar, "span", "", Number(high.toPrecision(3)));
      for (const [key, shade] of [["nan", NAN], ["inf", INF]].filter(([key]) => panel[key])) {
        add(bar, "b").style.background = `rgb(${shade})`;
        add(bar, "span", "", key);
      }
    }

    function pixel(panel, cell) {
      const values = channels(cell).map((each) => Number(panel.values[offset(each)]));
      const odd = values.find((value) => !Number.isFinite(value));
      if (channel === null || odd !== undefined) return colour(odd ?? values[0], Math.max(-panel.low, panel.high));
      const [low, high] = data.levels, levels = values.map((value) => (255 * (value - low)) / (high - low));
      return levels.length === 1 ? [levels[0], levels[0], levels[0]] : levels;
    }

    function paint(canvas, panel, slice) {
      const { width, height } = canvas, small = document.createElement("canvas");
      const image = new ImageData((small.width = columns), (small.height = rows));
      const odd = [], wrong = [];
      for (let row = 0; row < rows; row++) {
        for (let column = 0; column < columns; column++) {
          const cell = within(slice, row, column), shade = pixel(panel, cell), at = 4 * (row * columns + column);
          image.data[at + 3] = hidden?.[offset(cell)] ? 0 : 255;
          image.data.set(shade, at);
          if (shade === NAN || shade === INF) odd.push([row, column, shade]);
          else if (panel.title === "error" && panel.values[offset(cell)]) wrong.push([row, column, POSITIVE]);
        }
      }
      small.getContext("2d").putImageData(image, 0, 0);
      const pen = canvas.getContext("2d"), across = width / columns, down = height / rows;
      pen.imageSmoothingEnabled = across < 1 || down < 1;
      pen.drawImage(small, 0, 0, width, height);
      pen.fillStyle = "#0006";
      [rowAxis, columnAxis].forEach((axis, side) => {
        const step = tile && axis !== null && (tile[side] / block[axis]) * (side ? across : down);
        for (let at = step; step >= 4 && at < (side ? width : height); at += step) {
          side ? pen.fillRect(at, 0, 1, height) : pen.fillRect(0, at, width, 1);
        }
      });
      // Scaling down would lose a lone cell, so these are drawn again, and ringed if they are few.
      const lone = [NAN, INF].map((shade) => odd.filter((each) => each[2] === shade));
      for (const group of [lone[1], lone[0], wrong.length <= MOST_RINGS ? wrong : []]) {
        for (const [row, column, shade] of Math.min(across, down) < 8 ? group : []) {
          pen.fillStyle = pen.strokeStyle = `rgb(${shade})`;
          if (shade !== POSITIVE) {
            pen.fillRect(Math.floor(column * across), Math.floor(row * down), Math.ceil(across), Math.ceil(down));
          }
          if (group.length > MOST_RINGS / 4) continue;
          pen.lineWidth = 2;
          pen.beginPath();
          pen.arc((column + 0.5) * across, (row + 0.5) * down, 7, 0, 2 * Math.PI);
          pen.stroke();
        }
      }
    }

    function tabulate(slice, row, column) {
      const near = (centre, length) => {
        const size = Math.min(length, panels.length > 1 || channel !== null ? AROUND - 2 : AROUND);
        const first = Math.min(Math.max(centre - (size >> 1), 0), length - size);
        return range(first, first + size);
      };
      tables.replaceChildren();
      root.parentElement.querySelectorAll(".tp-tables:not(.tp-around)").forEach((each) => each.remove());
      for (const panel of panels) {
        const table = add(tables, "table");
        add(table, "caption", "", `${panel.title} around ${indexText(within(slice, row, column))}`.trim());
        const head = add(table, "tr");
        add(head, "th");
        near(column, columns).forEach((each) => add(head, "th", "", span(columnAxis, each)));
        for (const r of near(row, rows)) {
          const line = add(table, "tr");
          add(line, "th", "", rowAxis === null ? "" : span(rowAxis, r));
          for (const c of near(column, columns)) {
            const text = valueText(panel, within(slice, r, c)), kind = text.match(/nan|inf/);
            add(line, "td", `${kind ? `tp-${kind[0]}` : ""} ${r === row && c === column ? "tp-picked" : ""}`, text);
          }
        }
      }
    }

    function figure(parent, panel, slice, cursors) {
      const side = maps === 1 ? 420 : maps <= 4 ? 240 : maps <= 12 ? 170 : 120;
      const tall = rowAxis === null ? 1 : shape[rowAxis], wide = shape[columnAxis];
      const unit = Math.min(side / Math.max(tall, wide), 36), made = add(parent, "figure");
      const places = outer.filter((axis) => shape[axis] > 1).map((axis) => `${name(axis)}${names[axis] ? "" : ":"} ${span(axis, slice[axis])}`);
      add(made, "figcaption", "", [panel.title, ...places].filter(Boolean).join(", "));
      const down = add(made, "div", "tp-ticks tp-down"), frame = add(made, "div", "tp-frame");
      for (const [ticks, axis] of [[down, rowAxis], [add(made, "div", "tp-ticks tp-across"), columnAxis]]) {
        if (axis !== null) [0, name(axis), shape[axis] - 1].forEach((text) => add(ticks, "span", "", text));
      }
      const canvas = add(frame, "canvas"), cursor = add(frame, "div", "tp-cursor");
      canvas.width = Math.max(Math.round(wide * unit), 100);
      canvas.height = Math.max(Math.round(tall * unit), tall > 1 ? 100 : 32);
      cursor.hidden = true;
      cursors.push(cursor);
      paint(canvas, panel, slice);
      const under = (event) => {
        const box = canvas.getBoundingClientRect();
        const clamped = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
        return [clamped((event.clientY - box.top) / box.height, rows), clamped((event.clientX - box.left) / box.width, columns)];
      };
      canvas.onpointermove = (event) => {
        const [row, column] = under(event), cell = within(slice, row, column);
        const values = panels.map((each) => `${each.title || data.meaning} ${valueText(each, cell)}`.trim());
        readout.textContent = [indexText(cell), ...values].join("   ");
        for (const each of cursors) {
          each.hidden = false;
          Object.assign(each.style, {
            top: `${(100 * row) / rows}%`, left: `${(100 * column) / columns}%`,
            height: `${100 / rows}%`, width: `${100 / columns}%`,
          });
        }
      };
      canvas.onpointerleave = () => cursors.forEach((each) => (each.hidden = true));
      canvas.onclick = (event) => tabulate(slice, ...under(event));
    }

    function redraw() {
      const slices = laidOut.reduce(
        (found, axis) => found.flatMap((slice) => range(0, cells[axis]).map((n) => slice.map((at, k) => (k === axis ? n : at)))),
        [[...chosen]],
      );
      gallery.replaceChildren();
      let line;
      for (const slice of slices) {
        const cursors = [];
        if (!line || panels.length > 1) line = add(gallery, "div", "tp-row");
        panels.forEach((panel) => figure(line, panel, slice, cursors));
      }
    }
    redraw();
  }

  // A notebook may run this apart from its own output, so it looks for all that are not yet drawn.
  document.querySelectorAll(".tp-view[data-tp]:empty").forEach(draw);
})();
