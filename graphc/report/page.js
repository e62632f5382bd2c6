"use strict";
// Everything from the data goes in as text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const LANE = 13, WIDEST_RAIL = 130, BEND = 16;

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  for (const child of children) made.append(child);
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const counted = (count, one, many = one + "s") => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const isKernel = (row) => row.launch !== null;

function show(title, ...parts) {
  document.querySelectorAll(".selected, .lit").forEach((old) => old.classList.remove("selected", "lit"));
  document.getElementById("details").replaceChildren(element("h2", "", title), ...parts.flat());
}

function part(title, ...lines) {
  const kept = lines.filter(Boolean).map((line) => (line instanceof Node ? line : element("div", "line", line)));
  return kept.length ? [element("h3", "", title), ...kept] : [];
}

function showOverview() {
  const rules = data.rules.map((rule) => `${rule.name} × ${rule.count} (${rule.places.slice(0, 3).join(", ")})`);
  show(
    "This program",
    element("p", "hint", "Data flows downwards. Click an op or a kernel for its shapes and source."),
    part("Rules that fired", ...(rules.length ? rules : ["none"])),
    part("Peak memory, in bytes", data.memory),
  );
}

function showRow(row) {
  const source = isKernel(row) && data.sources[data.sourceOfLaunch[row.launch]];
  show(
    isKernel(row) ? `Kernel ${row.launch}: ${row.name}` : row.name,
    part(isKernel(row) ? "Writes" : "Value", row.type),
    part("Reads", ...row.operands),
    part("Options", row.options),
    part("Built at", row.place, row.code && element("pre", "code", row.code)),
    part("Generated code", source && element("pre", "source", source)),
  );
}

function selectable(button, row, edges = () => []) {
  button.onclick = () => {
    showRow(row);
    button.classList.add("selected");
    edges().forEach((edge) => edge.classList.add("lit"));
  };
  return button;
}

// A column of rows, with the edges in lanes on a rail beside it.
class Column {
  constructor(id, { rows, repeats }) {
    Object.assign(this, { rows, repeats, graph: document.querySelector(`#${id} .graph`), unfolded: new Set() });
    this.build();
    new ResizeObserver(() => this.drawRail()).observe(this.graph);
  }

  build() {
    this.heads = new Map();
    this.shownAs = this.rows.map((_, at) => at);
    const parts = document.createDocumentFragment();
    let at = 0;
    for (const repeat of this.repeats) {
      while (at < repeat.start) parts.append(this.rowElement(at++));
      parts.append(this.repeatElement(repeat));
      at += repeat.length * repeat.times;
    }
    while (at < this.rows.length) parts.append(this.rowElement(at++));
    this.rail = shape("svg", {});
    this.graph.replaceChildren(this.rail, parts);
    this.drawRail();
  }

  rowElement(at) {
    const row = this.rows[at];
    const name = element("span", "name", isKernel(row) ? `${row.launch} ${row.name}` : row.name);
    const head = element("button", "head", name, element("span", "note", row.note), element("span", "type", row.type));
    this.heads.set(at, selectable(head, row, () => this.rail.querySelectorAll(`.from${at}, .to${at}`)));
    const chips = row.ops.map((op) => selectable(element("button", `chip ${op.kind}`, op.name), op));
    let made = isKernel(row)
      ? element("div", `kernel ${row.kind}`, head, element("div", "chips", ...chips))
      : element("div", `row ${row.kind}`, head);
    for (let level = 0; level < row.depth; level++) made = element("div", "inside", made);
    return made;
  }

  repeatElement(repeat) {
    const isOpen = this.unfolded.has(repeat);
    const toggle = element("button", "fold", `${isOpen ? "▾" : "▸"} × ${repeat.times} `);
    toggle.append(element("small", "", isOpen ? "all shown; click to fold" : "the first is shown; click to unfold"));
    toggle.setAttribute("aria-expanded", isOpen);
    toggle.onclick = () => {
      if (!this.unfolded.delete(repeat)) this.unfolded.add(repeat);
      this.build();
      this.graph.querySelectorAll(".fold")[this.repeats.indexOf(repeat)].focus();
    };
    const frame = element("div", "repeat", toggle);
    for (let step = 0; step < repeat.length * repeat.times; step++) {
      this.shownAs[repeat.start + step] = repeat.start + (isOpen ? step : step % repeat.length);
      if (isOpen && step && step % repeat.length === 0) frame.append(element("hr", ""));
      if (isOpen || step < repeat.length) frame.append(this.rowElement(repeat.start + step));
    }
    return frame;
  }

  // For each row that is shown, those that it reads. A folded row's edges to other blocks go to its first twin.
  edges() {
    const sources = new Map([...this.heads.keys()].map((at) => [at, new Set()]));
    const blockOf = [];
    for (const repeat of this.repeats) {
      for (let step = 0; step < repeat.length * repeat.times; step++) blockOf[repeat.start + step] = repeat;
    }
    this.rows.forEach((row, at) => {
      for (const source of row.reads) {
        if (this.shownAs[at] === at || blockOf[source] !== blockOf[at]) {
          sources.get(this.shownAs[at]).add(this.shownAs[source]);
        }
      }
    });
    return sources;
  }

  drawRail() {
    const sources = this.edges(), lastReader = new Map(), laneOf = new Map(), busyUntil = [];
    sources.forEach((reads, at) => reads.forEach((source) => lastReader.set(source, at)));
    for (const at of sources.keys()) {
      const free = busyUntil.findIndex((until) => until <= at);
      laneOf.set(at, free < 0 ? busyUntil.length : free);
      busyUntil[laneOf.get(at)] = lastReader.get(at) ?? at;
    }
    const pitch = Math.min(LANE, WIDEST_RAIL / busyUntil.length);
    this.graph.style.setProperty("--rail", `${Math.ceil(pitch * busyUntil.length) + 10}px`);
    const top = this.graph.getBoundingClientRect().top, points = new Map();
    this.heads.forEach((head, at) => {
      const box = head.getBoundingClientRect();
      points.set(at, [7 + laneOf.get(at) * pitch, box.top + box.height / 2 - top]);
    });
    const drawn = document.createDocumentFragment();
    sources.forEach((reads, at) => reads.forEach((source) => {
      const [x0, y0] = points.get(source), [x1, y1] = points.get(at), middle = y1 - BEND / 2;
      const d = `M${x0} ${y0}V${y1 - BEND}C${x0} ${middle} ${x1} ${middle} ${x1} ${y1}`;
      drawn.append(shape("path", { d, class: `from${source} to${at}` }));
    }));
    points.forEach(([cx, cy], at) => drawn.append(shape("circle", { cx, cy, r: 4.5, class: this.rows[at].kind })));
    this.rail.replaceChildren(drawn);
  }
}

const ops = data.written.rows.filter((row) => !["input", "output", "argument"].includes(row.kind)).length;
const launches = counted(data.sourceOfLaunch.length, "launch", "launches");
document.getElementById("summary").textContent =
  `${counted(ops, "op")} became ${launches} of ${counted(data.kernels, "kernel")} on ${data.device}`;
document.getElementById("overview").onclick = showOverview;
new Column("written", data.written);
new Column("compiled", data.compiled);
showOverview();
