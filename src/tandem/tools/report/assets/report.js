// A run is {name, step, skipped, training, evaluation, seconds, samples, recipe?, swarm?}, where
// `training` and `evaluation` map each metric to {points, latest}.
const { runs, reload } = JSON.parse(document.getElementById("data").textContent);
const COLORS = ["#2f7ed8", "#e8772e", "#2fa36b", "#d64550", "#8d6bd1", "#a6763f", "#d866b0", "#8a8f98"];
const getColor = (index) => COLORS[index] ?? `hsl(${index * 137.5} 55% 50%)`;
runs.forEach((run, index) => (run.color = getColor(index)));
const TITLES = new Map([
  ["loss", "Loss"],
  ["lr", "Learning rate"],
  ["grad_norm", "Gradient norm"],
  ["tokens_per_s", "Tokens per second"],
]);

// The view options are stored in the URL fragment, so that they survive a reload.
const viewOptions = new URLSearchParams(location.hash.slice(1));
function createToggle(key, ...label) {
  const checkbox = createHtml("input", { type: "checkbox" });
  checkbox.checked = viewOptions.has(key);
  checkbox.onchange = () => {
    checkbox.checked ? viewOptions.set(key, "") : viewOptions.delete(key);
    history.replaceState(null, "", `#${viewOptions}`);
    renderReport();
  };
  return createHtml("label", {}, checkbox, " ", label);
}

const createRunLabel = (run) => [createDot(run.color), run.name];
const formatInteger = (value) => value?.toLocaleString("en") ?? "";
const collectKeys = (group) => [...new Set(runs.flatMap((run) => Object.keys(run[group] ?? {})))];
const createRow = (tag, cells) =>
  createHtml("tr", {}, cells.map((cell) => createHtml(tag, {}, cell)));
const createTable = (head, rows) =>
  createHtml("table", {}, createRow("th", head), rows.map((cells) => createRow("td", cells)));
const createCard = (...children) => createHtml("div", { class: "card" }, children);
const createSection = (title, cards, layout = "cards") =>
  cards.flat().length === 0
    ? []
    : createHtml("section", {}, createHtml("h2", {}, title), createHtml("div", { class: layout }, cards));

// The cumulative token count of `run` at `step`, interpolated between logged steps.
function interpolateTokens(run, step) {
  let [previousStep, previousTokens] = [0, 0];
  for (const [nextStep, , , tokens] of run.training.tokens?.points ?? []) {
    if (nextStep >= step) {
      const increase = (tokens - previousTokens) * (step - previousStep);
      return previousTokens + increase / (nextStep - previousStep);
    }
    [previousStep, previousTokens] = [nextStep, tokens];
  }
  return previousTokens;
}

function renderCharts(group, keys) {
  return keys.map((key) => {
    const lines = runs.map((run) => ({
      color: run.color,
      points: (run[group][key]?.points ?? []).map(([step, ...values]) =>
        [viewOptions.has("tokens") ? interpolateTokens(run, step) : step, ...values]),
    }));
    return renderChart(TITLES.get(key) ?? key, lines, viewOptions.has("log"));
  });
}

function renderOverview() {
  const getLatest = (run, key) => run.training[key]?.latest;
  return createCard(createTable(
    ["Run", "Step", "Tokens", "Loss", "Tokens/s", "Skipped steps"],
    runs.map((run) => [
      createRunLabel(run), formatInteger(run.step), formatInteger(getLatest(run, "tokens")),
      formatNumber(getLatest(run, "loss")), formatNumber(getLatest(run, "tokens_per_s")),
      formatInteger(run.skipped),
    ]),
  ));
}

function renderPhaseTimes(run) {
  const total = Object.values(run.seconds).reduce((sum, seconds) => sum + seconds, 0);
  if (!(total > 0)) return [];
  const phases = Object.entries(run.seconds).map(([name, seconds], index) =>
    ({ name, percent: (100 * seconds) / total, color: getColor(index) }));
  return createCard(
    createHtml("h3", {}, createRunLabel(run),
      createHtml("span", { class: "muted" }, ` ${formatNumber(total)} s`)),
    createHtml("div", { class: "bar" }, phases.map((phase) =>
      createHtml("div", { style: `width: ${phase.percent}%; background: ${phase.color}` }))),
    createHtml("div", { class: "readout" }, phases.map((phase) =>
      [createHtml("span", {}, createDot(phase.color), `${phase.name} ${phase.percent.toFixed(1)}%`), " "])),
  );
}

function renderSamples(run) {
  if (run.samples.length === 0) return [];
  const heading = createHtml("h3", {}, createRunLabel(run));
  return createCard(heading, run.samples.toReversed().map(({ step, text, png }) => [
    createHtml("div", { class: "muted" }, `Step ${formatInteger(step)}`),
    png
      ? createHtml("img", { src: `data:image/png;base64,${png}`, alt: "Samples" })
      : createHtml("pre", {}, text),
  ]));
}

function renderMembers(run) {
  const entries = Object.entries(run.swarm ?? {}).sort(([, a], [, b]) => b.rows - a.rows);
  if (entries.length === 0) return [];
  const total = entries.reduce((sum, [, { rows }]) => sum + rows, 0) || 1;
  return createCard(createHtml("h3", {}, createRunLabel(run)), createTable(
    ["Member", "Sequences", "Fraction", "Dropped"],
    entries.map(([name, { rows, dropped }]) =>
      [name, formatInteger(rows), `${((100 * rows) / total).toFixed(1)}%`, formatInteger(dropped)]),
  ));
}

function renderRecipes() {
  const rows = collectKeys("recipe").map((key) => [key, ...runs.map((run) => run.recipe?.[key] ?? "")]);
  const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
  const head = ["Option", ...runs.map(createRunLabel)];
  return rows.length === 0 ? [] : [createCard(
    differing.length > 0 ? createTable(head, differing) : [],
    createHtml("details", {}, createHtml("summary", {}, "All options"), createTable(head, rows)),
  )];
}

function renderReport() {
  const training = new Set([...TITLES.keys(), ...collectKeys("training")]);
  training.delete("tokens");
  const evaluation = collectKeys("evaluation").filter((key) => !/(\.tokens|\.records|_stderr)$/.test(key));
  document.querySelector("main").replaceChildren(createHtml(
    "div",
    {},
    createHtml("h1", {}, "Tandem report"),
    renderOverview(),
    createHtml("p", {}, createToggle("tokens", "By tokens, not steps"),
      createToggle("log", "Logarithmic"),
      reload > 0 ? createToggle("paused", "Pause reloading") : []),
    createSection("Training", renderCharts("training", [...training])),
    createSection("Validation", renderCharts("evaluation", evaluation)),
    createSection("Time per phase", runs.map(renderPhaseTimes)),
    createSection("Samples", runs.map(renderSamples)),
    createSection("Swarm members", runs.map(renderMembers)),
    createSection(runs.length > 1 ? "Recipe differences" : "Recipe", renderRecipes(), ""),
  ));
}

renderReport();
if (reload > 0) setInterval(() => viewOptions.has("paused") || location.reload(), reload * 1000);
