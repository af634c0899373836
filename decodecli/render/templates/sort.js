// A click on a column's title sorts its table, a second one reverses the order, and a third restores the first order.
addEventListener("DOMContentLoaded", () => document.querySelectorAll("table.metrics").forEach(makeSortable));

function makeSortable(table) {
  const [header, ...rows] = table.rows;
  // A row with no name continues the one above it, as the baseline's result does in a list of disagreements.
  const groups = [];
  for (const row of rows) {
    if (row.cells[0].textContent || !groups.length) groups.push([row]);
    else groups.at(-1).push(row);
  }
  if (groups.length < 2) return;

  for (const title of header.cells) {
    if (!title.textContent) continue;
    const isNumber = title.classList.contains("number");
    const orders = isNumber ? ["descending", "ascending"] : ["ascending", "descending"];
    const button = document.createElement("button");
    button.append(...title.childNodes);
    title.append(button);
    title.addEventListener("click", () => {
      const order = orders[orders.indexOf(title.ariaSort) + 1] ?? null;
      for (const other of header.cells) other.ariaSort = other === title ? order : null;
      const keyed = groups.map((group) => [sortKey(group[0].cells[title.cellIndex].textContent, isNumber), group]);
      const sign = order === "ascending" ? 1 : -1;
      // Cells with no value come last in both orders.
      if (order) keyed.sort(([a], [b]) => (a.length && b.length ? sign * compareKeys(a, b) : b.length - a.length));
      for (const [, group] of keyed) header.parentNode.append(...group);
    });
  }
}

// A key is a list of numbers and texts. Numbers within a name count as numbers too, so top_k=5 comes before top_k=20.
function sortKey(text, isNumber) {
  if (!isNumber) {
    const pieces = text ? text.replace(/ ★$/, "").split(/((?:(?<=^|=)-)?\d+(?:\.\d+)?(?:e-\d+)?)/) : [];
    return pieces.map((piece, at) => (at % 2 ? Number(piece) : piece));
  }
  if (text === "baseline") return [0];
  // Python writes an infinite value as a word of three letters, and a column of numbers has no other such word.
  const numbers = text.replaceAll(",", "").replaceAll(/\b[a-z]{3}\b/g, "1e999").match(/-?\d+(\.\d+)?(e[-+]?\d+)?/g) ?? [];
  return numbers.map(Number);
}

function compareKeys(a, b) {
  const at = a.findIndex((piece, at) => at < b.length && piece !== b[at]);
  if (at < 0) return a.length - b.length;
  return typeof a[at] === "number" ? a[at] - b[at] : a[at].localeCompare(b[at]);
}
