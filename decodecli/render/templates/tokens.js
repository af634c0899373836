// Untrusted text is only ever inserted through textContent.
const tip = document.getElementById("tip");
let marked = null;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function show(token) {
  marked?.classList.remove("marked");
  tip.hidden = !token;
  if (!token) return;
  const { title, rows, terms } = JSON.parse(token.dataset.tip);
  tip.replaceChildren(element("p", "quiet", title));
  for (const [label, percent, share, chosen] of rows) {
    const row = element("div", chosen ? "row chosen" : "row");
    const bar = element("i", "");
    bar.style.width = `${100 * share}%`;
    row.append(element("code", "", label), element("span", "number", percent), bar);
    tip.append(row);
  }
  if (terms) tip.append(element("p", "quiet", terms));
  token.setAttribute("aria-describedby", "tip");

  const box = [...token.getClientRects()].at(-1);
  const fitsBelow = box.bottom + tip.offsetHeight + 8 < innerHeight;
  tip.style.left = `${scrollX + Math.max(4, Math.min(box.left, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${scrollY + (fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6)}px`;
  const card = token.closest("article");
  marked = card.querySelectorAll("rect")[[...card.querySelectorAll(".token")].indexOf(token)];
  marked?.classList.add("marked");
}

for (const kind of ["mouseover", "focusin"]) {
  document.addEventListener(kind, (event) => show(event.target.closest(".token")));
}
document.addEventListener("keydown", (event) => {
  const token = event.target.closest(".token");
  if (event.key === "Escape") show(null);
  if (event.key === "ArrowRight") token?.nextElementSibling?.focus();
  if (event.key === "ArrowLeft") token?.previousElementSibling?.focus();
});
document.addEventListener("change", (event) => (document.body.dataset.colour = event.target.value));
