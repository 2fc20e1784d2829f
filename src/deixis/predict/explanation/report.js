// Draws the report for the chosen detection and decoder layer.

const data = JSON.parse(byId("data").textContent);
const [width, height] = data.size;
const unit = Math.max(width / 540, height / 416); // about one screen pixel, in the photo's pixels
const PALETTE = ["#4cc9f0", "#80ed99", "#ffd23f", "#ff6b9d", "#b69cff", "#ff9f45"];
const depth = data.traces[0].boxes.length;
let trace = data.traces[0];
let layer = depth - 1;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const findMax = (values) => values.reduce((a, b) => Math.max(a, b), 1e-9);
const share = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const decoding = () => data.decodings[trace.decoding];
const getLevelColour = (level) => PALETTE[level % PALETTE.length];

// Parts

function card(id, title, about, ...children) {
  const heading = [html("h2", {}, title), html("p", { class: "soft" }, about)];
  const hasPhoto = children[0] instanceof SVGElement;
  if (hasPhoto) children[0].setAttribute("aria-label", title);
  const properties = { id, class: hasPhoto ? "card pictured" : "card whole" };
  return html("section", properties, html("div", {}, heading), ...children);
}

const cover = (href, opacity) =>
  svg("image", { href, width, height, opacity, preserveAspectRatio: "none" });

// `zoom` enlarges the photo around a place. The marks scale with it, but not their outlines.
function photo(opacity, marks, { zoom, x, y } = { zoom: 1, x: 0, y: 0 }) {
  const viewBox = `${x} ${y} ${width / zoom} ${height / zoom}`;
  return svg("svg", { class: "photo", role: "img", viewBox }, cover(data.photo, opacity), marks.flat());
}

// A view in which the chosen query's boxes, with as much again around them, can be made out.
function computeZoom() {
  const boxes = [...trace.boxes, decoding().starts[trace.query]];
  const [x1, y1, x2, y2] = [0, 1, 2, 3].map((i) => (i < 2 ? Math.min : Math.max)(...boxes.map((x) => x[i])));
  const zoom = Math.max(1, Math.floor(Math.min(width / (x2 - x1 + 1) / 1.6, height / (y2 - y1 + 1) / 1.6, 6)));
  const start = (centre, side) => Math.max(0, Math.min(centre - side / zoom / 2, side - side / zoom));
  const note = zoom > 1 ? ` Enlarged ${zoom} times.` : "";
  return { zoom, note, x: start((x1 + x2) / 2, width), y: start((y1 + y2) / 2, height) };
}

const box = ([x1, y1, x2, y2], stroke, thickness, more = {}) =>
  svg("rect", { x: x1, y: y1, width: x2 - x1, height: y2 - y1, stroke, "stroke-width": thickness, ...more });

const dot = ([cx, cy], radius, fill) =>
  svg("circle", { cx, cy, r: radius * unit, fill, "fill-opacity": 0.88, stroke: "#000a", "stroke-width": 0.6 });

function bar(fraction, background) {
  const style = { width: percent(fraction), ...(background && { background }) };
  return html("div", { class: "bar" }, html("div", { style }));
}

// Each row is its heading, then its cells: text, an element, or a ready <td>.
function table(kind, head, rows, chosen) {
  const cell = (value) => (value?.tagName === "TD" ? value : html("td", {}, value));
  const line = ([name, ...cells], index) =>
    html("tr", { class: index === chosen && "chosen" }, html("th", { scope: "row" }, name), cells.map(cell));
  return html("div", { class: "scrolls" },
    html("table", { class: kind },
      html("thead", {}, html("tr", {}, head.map((name) => html("th", { scope: "col" }, name)))),
      html("tbody", {}, rows.map(line))));
}

function renderHeatTable(names, columns, values, top, chosen) {
  const cell = (value) => {
    const heat = value / top;
    const background = `color-mix(in srgb, var(--accent) ${percent(0.03 + 0.97 * heat)}, transparent)`;
    const tone = heat > 0.6 ? "strong" : heat < 0.05 && "faint";
    return html("td", { class: tone, style: { background } }, value.toFixed(2));
  };
  return table("heat", ["", ...columns], values.map((row, i) => [names[i], ...row.map(cell)]), chosen);
}

function renderLevelTable(heading, fractions, texts) {
  const rows = decoding().levels.map(([h, w], level) => [
    [swatch(getLevelColour(level)), `Level ${level + 1}`],
    `${w}×${h}`,
    bar(fractions[level], getLevelColour(level)),
    texts[level],
  ]);
  return table("rows", ["", "tokens", "", heading], rows);
}

// Cards

function renderStartCard() {
  const { starts, anchorScores, anchorLevels, levels } = decoding();
  const centre = ([x1, y1, x2, y2]) => [(x1 + x2) / 2, (y1 + y2) / 2];
  const radius = starts.length > 300 ? 2.2 : 3.5;
  const own = starts[trace.query];
  const dots = starts.map((start, query) => dot(centre(start), radius, getLevelColour(anchorLevels?.[query] ?? 0)));
  const marks = [dots.reverse(), box(own, "#fff", 2.5), dot(centre(own), 5, "#fff")];
  if (!anchorScores) {
    const about = `This model has no query selection: its ${starts.length} queries are learned. ` +
      `Each dot is the centre of a box after layer 1. Query ${trace.query} is in white.`;
    const area = ([x1, y1, x2, y2]) => ((x2 - x1) * (y2 - y1)) / (width * height);
    const rows = [["under 1%", -1, 0.01], ["1% to 10%", 0.01, 0.1], ["over 10%", 0.1, 2]].map(([name, low, high]) => {
      const count = starts.filter((x) => area(x) >= low && area(x) < high).length;
      return [name, bar(count / starts.length, PALETTE[0]), String(count)];
    });
    return card("start", "Where the queries start", about, photo(0.6, marks),
      table("rows", ["Box's share of the image", "", "queries"], rows));
  }
  const counts = levels.map((_, level) => anchorLevels.filter((x) => x === level).length);
  const about = `Every image token proposes a box, and the best ${starts.length} become anchors (dots). ` +
    `This one, in white, came from level ${anchorLevels[trace.query] + 1} and ranked ` +
    `${trace.query + 1}, with a score of ${anchorScores[trace.query].toFixed(2)}.`;
  return card("start", "The anchors that query selection picked", about, photo(0.6, marks),
    renderLevelTable("anchors", counts.map((count) => count / starts.length), counts.map(String)));
}

function renderBoxCard() {
  const { starts, anchorScores } = decoding();
  const marks = [
    anchorScores && box(starts[trace.query], "#fff", 1.5, { "stroke-dasharray": "5 4" }),
    trace.boxes.map((corners) => box(corners, "#fff", 1, { opacity: 0.55 })),
    box(trace.boxes[layer], trace.colour, 3),
  ];
  const rows = trace.boxes.map((corners, i) => [
    `Layer ${i + 1}`, bar(trace.scores[i]), trace.scores[i].toFixed(3), ...corners.map((x) => x.toFixed(1)),
  ]);
  const about = `Layer ${layer + 1} is in colour${anchorScores ? ", and the anchor is dashed" : ""}. ` +
    (data.found ? "The last layer's box and score are the detection." : "It ends below the threshold.");
  const view = computeZoom();
  return card("refinement", "Its box through the layers", about + view.note, photo(0.85, marks, view),
    table("rows", ["", "", "score", "x1", "y1", "x2", "y2"], rows, layer));
}

function renderPointsCard() {
  const heads = trace.weights[layer];
  const points = heads.flatMap((levels, head) => levels.flatMap((weights, level) =>
    weights.map((weight, i) => ({ weight, level, place: trace.points[layer][head][level][i] }))));
  points.sort((a, b) => b.weight - a.weight);
  const shares = decoding().levels.map((_, level) => sum(heads.map((x) => sum(x[level]))) / heads.length);
  const outside = points.filter(({ place: [x, y] }) => x < 0 || y < 0 || x > width || y > height).length;
  const about = `In layer ${layer + 1}, ${heads.length} heads read ${points.length} points in all` +
    `${outside ? `, ${outside} of them outside the image` : ""}. Larger dots weigh more. Level 1 is the finest.`;
  const view = computeZoom();
  const dots = points.map((x) => dot(x.place, (1.3 + 13 * Math.sqrt(x.weight)) / view.zoom, getLevelColour(x.level)));
  return card("looking", "Where it samples the image", about + view.note,
    photo(0.5, [box(trace.boxes[layer], "#fff", 1.5), dots], view),
    renderLevelTable("weight", shares, shares.map(share)));
}

function renderMapCard() {
  const [rows, columns] = decoding().levels[0];
  const [mean, ...heads] = trace.maps[layer];
  function renderHeatMap({ bytes }) {
    const canvas = html("canvas", { width: columns, height: rows });
    const pixels = new ImageData(columns, rows);
    [...atob(bytes)].forEach((byte, i) => {
      const heat = byte.charCodeAt(0) / 255; // from clear, through orange, to white
      pixels.data.set([255, 60 + 220 * heat, 560 * heat - 330, 330 * heat - 20], 4 * i);
    });
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return cover(canvas.toDataURL(), 1);
  }
  const small = (map, head) => {
    const figure = photo(0.35, [renderHeatMap(map)]);
    figure.setAttribute("aria-label", `Head ${head + 1}`);
    return figure;
  };
  const about = `Cross-attention in layer ${layer + 1} over ${columns}×${rows} image tokens: the mean, ` +
    `then each of ${heads.length} heads. The brightest token takes ${share(mean.peak)}` +
    (trace.words ? `, and the words take ${share(sum(trace.words[layer]))} in all.` : ".");
  return card("looking", "Where it looks in the image", about,
    photo(0.42, [renderHeatMap(mean), box(trace.boxes[layer], "#fff", 1, { opacity: 0.7 })]),
    html("div", { class: "heads" }, heads.map(small)));
}

function renderQueriesCard() {
  const attended = trace.attended[layer];
  const colour = (query, rank) => (query === trace.query ? "#fff" : PALETTE[rank]);
  const name = ({ query, box }) =>
    box ? `Query ${query}${query === trace.query ? " (itself)" : ""}` : "A question query";
  const marks = attended.map((x, rank) => x.box && box(x.box, colour(x.query, rank), 1 + 2 * x.weight / attended[0].weight));
  const rows = attended.map((x, rank) => [
    [swatch(x.query === trace.query ? "var(--soft)" : PALETTE[rank]), name(x)],
    bar(x.weight / attended[0].weight, x.query === trace.query ? "var(--soft)" : PALETTE[rank]),
    share(x.weight),
  ]);
  const about = `Self-attention in layer ${layer + 1}, as the mean of the heads. ` +
    "It is how queries learn of one another, so that only one claims each object.";
  return card("queries", "The queries that it attends to", about,
    photo(0.55, [box(trace.boxes[layer], "#fff", 1.5, { "stroke-dasharray": "5 4" }), marks.reverse()]),
    table("rows", ["", "", "weight"], rows));
}

function renderWordsCard() {
  if (!trace.words) return null;
  const names = trace.words.map((_, i) => `Layer ${i + 1}`);
  const about = "The mean of the heads. " +
    (trace.maps ? "Words and image tokens share one softmax, so the rest of each row went to the image." : "Each row adds up to one.");
  return card("words", "Its attention to each word", about,
    renderHeatTable(names, decoding().tokens, trace.words, findMax(trace.words.flat()), layer));
}

function renderMatrixCard() {
  const { queries, columns, values } = trace.matrix;
  const { tokens, starts } = decoding();
  const about = `The last layer's probabilities for the best of ${starts.length} queries` +
    `${tokens.length ? "" : ", and their likeliest classes"}. The arrays hold the whole matrix.`;
  return card("matrix", `Scores by query and ${tokens.length ? "token" : "class"}`, about,
    renderHeatTable(queries.map((query) => `Query ${query}`), columns, values, 1, queries.indexOf(trace.query)));
}

function renderShapesCard() {
  const written = (shapes) => shapes.map((shape) => `[${shape.join(", ")}]`);
  const rows = decoding().steps.map(({ title, module, inputs, outputs }) => [
    title,
    module,
    Object.entries(inputs).flatMap(([name, shapes]) => written(shapes).map((x) => `${name} ${x}`)).join("\n"),
    written(outputs).join("\n"),
  ]);
  return card("shapes", "Tensor shapes at each step", "As seen in this pass. The first layer of a stack stands for all.",
    table("shapes", ["Step", "Module", "Reads", "Gives"], rows));
}

function show() {
  const looking = trace.points ? renderPointsCard() : renderMapCard();
  const cards = [renderStartCard(), renderBoxCard(), looking, renderQueriesCard(), renderWordsCard(), renderMatrixCard(), renderShapesCard()];
  byId("cards").replaceChildren(...cards.filter(Boolean));
  byId("cards").classList.toggle("few-words", Boolean(trace.words) && decoding().tokens.length <= 8);
}

function outcome() {
  if (!data.found) return "Nothing passed the threshold, so this follows the best query.";
  const traced = data.traces.length < data.found ? `, of which the best ${data.traces.length} are traced` : "";
  return `${data.found} found${traced}.`;
}

byId("about").textContent = `${data.model} on ${data.name ?? "an image"} (${width}×${height}, ` +
  `seen at ${data.seenSize.join("×")}). ${outcome()}`;
byId("traces").append(...data.traces.map((one) =>
  choice("trace", one === trace, () => { trace = one; show(); },
    swatch(one.colour), html("bdi", {}, one.label), one.scores.at(-1).toFixed(2))));
byId("layers").append(...trace.boxes.map((_, i) =>
  choice("layer", i === layer, () => { layer = i; show(); }, String(i + 1))));
show();
