// Keeps a page up to date, by fetching it again and changing only what differs. Focus and scrolling stay.

const EVERY_MS = 3000;
const PATIENCE_MS = 20000;
const main = document.querySelector("main");
let latest = 0; // Numbers the requests, so that a slow answer never replaces a later one.

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("input")) return; // It holds what the reader typed.
  if (old.matches(".plot")) {
    old.dataset.chart = fresh.dataset.chart; // The rest of it is Plotly's.
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  const byId = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = old.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    const kept = wanted.id ? byId.get(wanted.id) : !next?.id && next;
    if (!kept || kept.nodeName !== wanted.nodeName) {
      old.insertBefore(wanted, next);
      continue;
    }
    while (next !== kept) next = dropped(next);
    next = kept.nextSibling;
    patch(kept, wanted);
  }
  while (next) next = dropped(next);

  function dropped(node) {
    const after = node.nextSibling;
    byId.delete(node.id);
    node.remove();
    return after;
  }
}

async function drawCharts() {
  if (main.querySelector(".plot")) (await import("./charts.js")).drawAll();
}

async function refresh() {
  const number = ++latest;
  let fresh = null;
  try {
    const answer = await fetch(location.origin + location.pathname + location.search, {
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
  } catch {
    // The notice below says so.
  }
  if (number !== latest) return;
  document.querySelector("#offline").hidden = fresh !== null;
  if (fresh) {
    patchChildren(main, fresh);
    drawCharts();
  }
}

async function keepUpdating() {
  if (!document.hidden && document.querySelector("#updating").checked) await refresh();
  setTimeout(keepUpdating, EVERY_MS);
}

// The search narrows the list as one types, and goes into the address so that it can be shared.
main.addEventListener("input", ({ target }) => {
  if (target.name !== "q") return;
  history.replaceState(null, "", target.value ? `/?${new URLSearchParams({ q: target.value })}` : "/");
  refresh();
});

drawCharts();
setTimeout(keepUpdating, EVERY_MS);
