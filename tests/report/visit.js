// Clicks through the page as a reader would, and leaves what it saw in an output element.
{
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((found) => found.textContent);
  const middle = (found) => found.getBoundingClientRect().top + found.getBoundingClientRect().height / 2;
  const toggleAll = () => all(".fold").forEach((_, at) => all(".fold")[at].click());
  const details = () => document.getElementById("details").textContent;
  const state = () => {
    const heads = all(".head");
    return {
      ops: all("#written .row").length,
      kernels: all(".kernel").length,
      dots: all("circle").length,
      strayDots: all("circle").filter((dot, at) => Math.abs(middle(dot) - middle(heads[at])) > 1).length,
      edges: all("path").length,
      height: Math.max(...all(".graph").map((graph) => graph.offsetHeight)),
    };
  };

  const seen = { overview: details(), folds: texts(".fold"), folded: state() };
  Object.assign(seen, { before: texts("#written .name"), after: texts(".chip") });
  all("#written .name").find((name) => name.textContent === "tanh").click();
  seen.op = details();
  document.querySelector(".kernel.attention .head").click();
  Object.assign(seen, { kernel: details(), source: texts(".source")[0], litEdges: all(".lit").length });
  toggleAll();
  seen.unfolded = state();
  toggleAll();
  seen.refolded = state();
  seen.markup = all("img, b, i").length;
  seen.requests = performance.getEntriesByType("resource").length;
  seen.title = document.title;
  document.body.appendChild(document.createElement("output")).textContent = JSON.stringify(seen);
}
