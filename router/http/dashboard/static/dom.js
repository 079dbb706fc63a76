// Making elements, and wording numbers. A string only ever becomes a text node.

const byId = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function withTitle(title, node) {
  node.title = title;
  return node;
}

/** Leaves what has not changed in place, so that selections and tooltips outlast a poll. */
function setChildren(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** `parts` are [class, size] pairs. */
function bar(className, parts, total) {
  const pieces = parts
    .filter(([, size]) => size > 0)
    .map(([name, size]) => {
      const piece = element("i", name);
      piece.style.width = `${(100 * size) / total}%`;
      return piece;
    });
  return element("div", `bar ${className}`, ...pieces);
}

function legend(names) {
  return names.map((name) => element("span", "", element("i", name), name.replace("_", " ")));
}

function count(number) {
  const options = { maximumFractionDigits: number < 10 || number >= 1e4 ? 1 : 0 };
  return number.toLocaleString("en", number >= 1e4 ? { notation: "compact", ...options } : options);
}

function duration(seconds) {
  const [value, unit] = seconds < 0.9995 ? [1000 * seconds, "ms"] : [seconds, "s"];
  return `${Number(value.toPrecision(value < 10 ? 2 : 3))} ${unit}`;
}
