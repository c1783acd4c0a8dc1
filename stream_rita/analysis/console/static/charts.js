// Draws the charts that charts.py describes, with Plotly. It is loaded only by pages that have one.

await new Promise((onload, onerror) => {
  const src = "/static/plotly.min.js";
  document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
});

// Each series has its own dash and marker as well as its colour, which is from the Okabe-Ito palette.
const COLOURS = ["#1a8ad4", "#d98e04", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8f7ee7", "#999999"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "x", "star", "triangle-down"];
const LONGEST_NAME = 32;
const dark = matchMedia("(prefers-color-scheme: dark)");
const shown = new WeakMap();

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const formatOf = (chart) => (chart.percent ? ".1%" : ".3~g");

// Plotly reads tags in a label, and an arm's name must stay text.
function label(name) {
  const letters = [...name];
  const short = letters.length > LONGEST_NAME ? [...letters.slice(0, 22), "…", ...letters.slice(-9)] : letters;
  return short.join("").replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function lineTraces(chart, series, at) {
  const color = COLOURS[at % COLOURS.length];
  const format = formatOf(chart);
  const line = {
    x: chart.periods,
    y: series.values,
    name: label(series.name),
    legendgroup: String(at),
    mode: chart.kind === "points" ? "markers" : "lines+markers",
    line: { color, width: 2, dash: DASHES[at % DASHES.length] },
    marker: { color, size: 7, symbol: SYMBOLS[at % SYMBOLS.length], maxdisplayed: chart.kind === "points" ? 0 : 20 },
    cliponaxis: false,
    hovertemplate: `%{y:${format}}`,
  };
  if (!series.lows.length) return [line];

  line.customdata = series.lows.map((low, point) => [low, series.highs[point]]);
  line.hovertemplate += ` (%{customdata[0]:${format}} to %{customdata[1]:${format}})`;
  const known = (_, point) => series.lows[point] !== null;
  const periods = chart.periods.filter(known);
  const band = {
    x: [...periods, ...periods.toReversed()],
    y: [...series.highs.filter(known), ...series.lows.filter(known).reverse()],
    legendgroup: String(at),
    showlegend: false,
    mode: "lines",
    line: { color: `${color}55`, width: 1, dash: line.line.dash },
    fill: "toself",
    fillcolor: `${color}22`,
    hoverinfo: "skip",
  };
  return [band, line];
}

function heatTrace(chart) {
  const shares = chart.series.map((series) => series.values);
  const ticks = [0, 0.05, 0.25, 0.5, 1];
  return {
    type: "heatmap",
    x: chart.periods,
    y: chart.series.map((series) => series.name),
    z: shares.map((row) => row.map(Math.sqrt)), // Or a share of a few percent would not show.
    customdata: shares,
    zmin: 0,
    zmax: 1,
    colorscale: [[0, themed("--card")], [1, themed("--link")]],
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: ticks.map(Math.sqrt), ticktext: ticks.map((tick) => `${100 * tick}%`) },
    hovertemplate: "Period %{x}, probability %{y}: %{customdata:.1%}<extra></extra>",
  };
}

function draw(element) {
  const chart = JSON.parse(element.dataset.chart);
  const isHeat = chart.kind === "heat";
  const axis = { gridcolor: themed("--rule"), fixedrange: true, automargin: true, zeroline: false };
  const layout = {
    uirevision: chart.name, // A series that the reader has hidden stays hidden.
    margin: { l: 8, r: 8, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 12, color: themed("--faint") },
    hovermode: isHeat ? "closest" : "x unified",
    hoverlabel: { bgcolor: themed("--card"), bordercolor: themed("--rule"), font: { color: themed("--ink") }, namelength: -1 },
    dragmode: false, // So that a finger on a chart scrolls the page.
    showlegend: !isHeat && chart.series.length > 1,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    xaxis: {
      ...axis,
      showgrid: false,
      ticks: "",
      title: { text: "Period", standoff: 6 },
      dtick: chart.periods.at(-1) - chart.periods[0] < 8 ? 1 : undefined,
    },
    yaxis: isHeat ? { ...axis, showgrid: false, type: "category", ticks: "" } : {
      ...axis,
      ticklabelstandoff: 4,
      tickformat: chart.percent ? "~%" : "",
      zeroline: chart.kind === "intervals",
      zerolinecolor: themed("--faint"),
    },
  };
  // An unseen trace stretches the axis. Plotly's own option for that does not help a flat line.
  const stretch = { x: chart.spans.map(() => chart.periods[0]), y: chart.spans, mode: "none", hoverinfo: "skip", showlegend: false };
  const lines = () => [...chart.series.flatMap((series, at) => lineTraces(chart, series, at)), stretch];
  const traces = isHeat ? [heatTrace(chart)] : lines();
  Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
}

export async function drawAll() {
  for (const element of document.querySelectorAll(".plot")) {
    const wanted = dark.matches + element.dataset.chart;
    if (shown.get(element) === wanted) continue;
    shown.set(element, wanted);
    draw(element);
    await new Promise((resume) => setTimeout(resume)); // Lets the browser show it, and answer the reader.
  }
}

dark.addEventListener("change", drawAll);
