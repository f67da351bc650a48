// Builds elements. Strings always become text nodes, so compiler output and file names are never read as HTML.

/** Children that are false, null or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children.filter(Boolean));
  return created;
}

export function text(className, content) {
  return element("span", { className }, content);
}

/** Kiln's messages put commands between backticks. */
export function prose(content) {
  const parts = content.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  return element("p", {}, ...parts);
}

export function row(...children) {
  return element("div", { className: "kiln-row" }, ...children);
}

export function card(...children) {
  return element("li", { className: "kiln-card" }, ...children);
}

export function button(label, onclick) {
  return element("button", { className: "kiln-button", type: "button", onclick }, label);
}

/** Unchanged text is left alone, so that a selection in it survives a refresh. */
export function setText(target, content) {
  if (target.textContent !== content) target.textContent = content;
}

/** Returns a function that shows items in `list`. An item keeps its element, and so its focus, while its key stays. */
export function keyedList(list, keyOf, create, update = () => {}) {
  let shown = new Map();
  return (items) => {
    const wanted = new Map(items.map((item) => [keyOf(item), shown.get(keyOf(item)) ?? create(item)]));
    for (const [key, child] of shown) {
      if (!wanted.has(key)) child.remove();
    }
    [...wanted.values()].forEach((child, index) => {
      if (list.children[index] !== child) list.insertBefore(child, list.children[index] ?? null);
    });
    for (const item of items) update(wanted.get(keyOf(item)), item);
    shown = wanted;
  };
}
