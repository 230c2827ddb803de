// What the other scripts share. Every text of a run reaches the page through `add`, as text.
const $ = id => document.getElementById(id);
const runs = JSON.parse($("data").textContent);
const colour = index => ["#1c7ed6", "#f76707", "#2f9e44", "#ae3ec9", "#e03131", "#0c8599", "#868e96"][index % 7];
const short = value => String(Number(value.toPrecision(3)));

function add(parent, tag, text = "", attributes = {}) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function key(parent, index, text) {
  const entry = add(parent, "span", "", {class: "key"});
  add(entry, "i", "", {style: `background: ${colour(index)}`});
  entry.append(text);
}
