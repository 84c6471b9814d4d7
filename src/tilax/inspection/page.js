"use strict";
const SIDE = 220; // Pixels along an array's longer axis.

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Draws two axes of an operand, or one, and returns the function that moves its block to a point.
function addArray(figure, operand, rowAxis, columnAxis, width, height) {
  const along = (values, axis, absent) => (axis < 0 ? absent : values[axis]);
  const [rows, columns] = [rowAxis, columnAxis].map((axis) => along(operand.shape, axis, 1) || 1);
  const box = (start) => [
    (along(start, columnAxis, 0) / columns) * width,
    (along(start, rowAxis, 0) / rows) * height,
    (along(operand.block, columnAxis, 1) / columns) * width,
    (along(operand.block, rowAxis, 1) / rows) * height,
  ];
  const array = add(figure, "div", { className: "array" });
  const cell = box(operand.block).slice(2).map((size) => (size < 5 ? "100%" : `${size}px`));
  Object.assign(array.style, { width: `${width}px`, height: `${height}px`, backgroundSize: cell.join(" ") });
  const trail = add(array, "canvas", { width, height }).getContext("2d");
  const block = add(array, "div", { className: "block" });
  return (point) => {
    const start = operand.starts[point];
    const [x, y, w, h] = box(start);
    const edges = [Math.min(x, width - 3), Math.min(y, height - 3), w, h].map((n) => `${n}px`);
    [block.style.left, block.style.top, block.style.width, block.style.height] = edges;
    trail.clearRect(0, 0, width, height);
    trail.fillStyle = getComputedStyle(block).backgroundColor;
    const outer = rowAxis < 0 ? columnAxis : rowAxis;
    for (const earlier of operand.starts.slice(0, point))
      if (earlier.every((n, axis) => axis >= outer || n === start[axis])) trail.fillRect(...box(earlier));
  };
}

function addOperand(parent, operand) {
  const figure = add(parent, "figure", { className: operand.is_output ? "output" : "input" });
  const caption = add(figure, "figcaption");
  add(caption, "b", { textContent: operand.name });
  add(caption, "small", { textContent: `${operand.dtype}[${operand.shape.join(", ")}]` });
  if (!operand.starts) {
    add(figure, "p", { className: "note", textContent: operand.note });
    return () => {};
  }
  const rank = operand.shape.length;
  const [rows, columns] = [1, 1, ...operand.shape].slice(-2).map((size) => size || 1);
  const pixels = (size) => Math.max(Math.round((SIDE * size) / Math.max(rows, columns)), size > 1 ? 64 : 20);
  const moves = [];
  for (let axis = 0; axis < rank - 2; axis++) moves.push(addArray(figure, operand, -1, axis, SIDE, 10));
  moves.push(addArray(figure, operand, rank - 2, rank - 1, rank ? pixels(columns) : 20, rank > 1 ? pixels(rows) : 20));
  const slice = add(figure, "code");
  return (point) => {
    for (const move of moves) move(point);
    const start = operand.starts[point];
    const overhangs = start.some((n, axis) => n < 0 || n + operand.block[axis] > operand.shape[axis]);
    const ranges = start.map((n, axis) => `${n}:${n + operand.block[axis]}`);
    slice.textContent = `[${ranges.join(", ")}]${overhangs ? " past the edge" : ""}`;
  };
}

function setUpWalk(root) {
  const { steps, operands } = JSON.parse(root.dataset.walk);
  const count = steps.reduce((total, axis) => total * axis.length, 1);
  if (!count) return void add(root, "p", { textContent: "The grid is empty." });
  const strides = steps.map((_, k) => steps.slice(k + 1).reduce((total, axis) => total * axis.length, 1));
  let point = 0;
  let timer = null;
  const controls = add(root, "div", { className: "controls" });
  add(controls, "button", { className: "back", textContent: "Back", onclick: () => show(point - 1) });
  add(controls, "button", { className: "next", textContent: "Next", onclick: () => show(point + 1) });
  const play = add(controls, "button", { textContent: "Play" });
  play.onclick = () => {
    timer = timer ? clearInterval(timer) : setInterval(() => show(point + 1), 250);
    play.textContent = timer ? "Pause" : "Play";
  };
  const sliders = steps.map((axis, k) => {
    const label = add(controls, "label", { textContent: `axis ${k}` });
    const oninput = () => show(sliders.reduce((total, slider, n) => total + slider.valueAsNumber * strides[n], 0));
    return add(label, "input", { type: "range", min: 0, max: axis.length - 1, oninput });
  });
  const readout = add(controls, "output");
  const figures = add(root, "div", { className: "operands" });
  const moves = operands.map((operand) => addOperand(figures, operand));
  root.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step && event.target.tagName !== "INPUT") show(point + step);
  };

  function show(wanted) {
    point = (wanted + count) % count;
    const positions = steps.map((axis, k) => Math.floor(point / strides[k]) % axis.length);
    sliders.forEach((slider, k) => (slider.value = positions[k]));
    readout.textContent = `grid point (${positions.map((n, k) => steps[k][n]).join(", ")})`;
    for (const move of moves) move(point);
  }
  show(0);
}

// Shows one pass at a time, and marks the lines that it changed in more than their numbering.
function setUpPasses(root) {
  const [tabs, stages] = ["button", "pre"].map((tag) => [...root.querySelectorAll(tag)]);
  const lines = stages.map((stage) => stage.textContent.split("\n"));
  const essence = (line) => line.trim().replace(/%\d+/g, "%");
  function show(chosen) {
    const before = new Set(lines[Math.max(chosen - 1, 0)].map(essence));
    stages[chosen].replaceChildren();
    for (const line of lines[chosen])
      add(stages[chosen], before.has(essence(line)) ? "span" : "mark", { textContent: `${line}\n` });
    tabs.forEach((tab, n) => tab.classList.toggle("chosen", n === chosen));
    stages.forEach((stage, n) => (stage.hidden = n !== chosen));
  }
  tabs.forEach((tab, n) => (tab.onclick = () => show(n)));
  show(tabs.length - 1);
}

document.querySelectorAll(".walk").forEach(setUpWalk);
document.querySelectorAll(".passes").forEach(setUpPasses);
