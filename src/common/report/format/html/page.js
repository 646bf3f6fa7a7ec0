"use strict";

// The body of a card far down a list is markup that the browser has kept as text.
document.addEventListener("toggle", ({ target }) => {
  const waiting = target.querySelector(":scope > noscript");
  if (waiting) waiting.outerHTML = waiting.textContent;
}, true);

// A click widens a call of a flame graph, with its callers, to the whole graph.
document.addEventListener("click", ({ target }) => {
  const call = target.closest(".flames button")?.parentElement;
  if (!call) return;
  const graph = call.closest(".flames");
  for (const old of graph.querySelectorAll(".wide")) old.className = "";
  call.className = "wide";
  for (let it = call.parentElement; it !== graph; it = it.parentElement) it.className = "wide caller";
});

document.addEventListener("input", () => {
  const kind = document.getElementById("kind").value;
  const text = document.getElementById("filter").value.toLowerCase();
  for (const heading of document.querySelectorAll("#findings > details > summary")) {
    const isOfKind = !kind || heading.firstChild.textContent === kind;
    heading.parentElement.hidden = !isOfKind || !heading.textContent.toLowerCase().includes(text);
  }
});
