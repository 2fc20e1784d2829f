// Shows a reply: boxes and masks on the photo, phrases in the caption, and the list.
"use strict";

const MASK_COLUMNS = 900;
const MOST_SHOWN = 1000; // the download has them all

const colourOf = (index) => `hsl(${(40 + index * 222.5) % 360} 95% ${[62, 72, 67][index % 3]}%)`;

// COCO's run lengths as a path of upright strips, from every `step`-th column.
function buildMaskPath({ size: [height, width], counts }) {
  const step = Math.ceil(width / MASK_COLUMNS);
  const strips = [];
  let start = 0;
  counts.forEach((count, index) => {
    const end = start + count;
    const first = Math.ceil(Math.floor(start / height) / step) * step;
    for (let x = first; index % 2 && x * height < end; x += step) {
      const [top, bottom] = [Math.max(start - x * height, 0), Math.min(end - x * height, height)];
      strips.push(`M${x} ${top}h${step}V${bottom}h${-step}z`);
    }
    start = end;
  });
  return strips.join("");
}

class Results {
  constructor(reply) {
    this.reply = reply;
    const labels = [...new Set(reply.detections.map((found) => found.label))];
    this.items = reply.detections.slice(0, MOST_SHOWN).map((found) => {
      const item = { found, colour: colourOf(labels.indexOf(found.label)) };
      return Object.assign(item, { box: this.box(item), row: this.row(item), mask: this.mask(item) });
    });
    byId("masks").setAttribute("viewBox", `0 0 ${reply.width} ${reply.height}`);
    byId("masks").replaceChildren(...this.items.map((item) => item.mask));
    byId("boxes").replaceChildren(...this.items.map((item) => item.box).reverse());
    byId("list").replaceChildren(...this.items.map((item) => item.row));
    byId("answer").hidden = reply.answer === undefined;
    byId("answer").replaceChildren(
      html("strong", {}, reply.answer),
      html("span", { class: "soft" }, `confidence ${reply.confidence?.toFixed(2)}`));
    byId("caption").hidden = reply.caption === undefined;
  }

  static clear() {
    for (const id of ["masks", "boxes", "list"]) byId(id).replaceChildren();
    byId("answer").hidden = byId("caption").hidden = true;
  }

  above(threshold) {
    return { ...this.reply, detections: this.reply.detections.filter((x) => x.score >= threshold) };
  }

  show(threshold) {
    for (const { found, box, row, mask } of this.items) {
      const hidden = found.score < threshold;
      for (const element of [box, row, mask]) element.toggleAttribute("hidden", hidden);
      if (!hidden && found.mask && !mask.hasAttribute("d")) mask.setAttribute("d", buildMaskPath(found.mask));
    }
    byId("caption").replaceChildren(...this.caption(this.items.filter((item) => !item.row.hidden)));
    this.placeTags();
  }

  box({ found, colour }) {
    const { width, height } = this.reply;
    const [x1, y1, x2, y2] = found.box.map((value, i) => value / (i % 2 ? height : width));
    const style = {
      "--colour": colour, left: percent(x1), top: percent(y1), width: percent(x2 - x1), height: percent(y2 - y1),
    };
    return html("div", { class: "box", style },
      html("span", {}, html("bdi", {}, found.label), ` ${found.score.toFixed(2)}`));
  }

  // Each tag goes to the corner of its box where it covers least of the better boxes' tags.
  placeTags() {
    const frame = byId("boxes").getBoundingClientRect();
    const shown = this.items.filter((item) => !item.box.hidden).map(({ box }) => ({
      tag: box.firstChild, box: box.getBoundingClientRect(), size: box.firstChild.getBoundingClientRect(),
    }));
    const taken = [];
    for (const { tag, box, size: { width, height } } of shown) {
      const shared = (start, length, other, otherLength) =>
        Math.max(0, Math.min(start + length, other + otherLength) - Math.max(start, other));
      const places = [box.left, box.right - width].flatMap((left) =>
        [box.top - height, box.top, box.bottom - height, box.bottom].map((top) => {
          const x = Math.max(frame.left, Math.min(left, frame.right - width));
          const y = Math.max(frame.top, Math.min(top, frame.bottom - height));
          const covered = taken.slice(0, 100).reduce((total, other) =>
            total + shared(x, width, other.x, other.width) * shared(y, height, other.y, height), 0);
          return { x, y, width, covered };
        }));
      const best = places.reduce((a, b) => (b.covered < a.covered ? b : a));
      taken.push(best);
      tag.style.translate = `${best.x - box.left}px ${best.y - box.top}px`;
    }
  }

  mask({ colour }) {
    return svg("path", { style: { "--colour": colour } });
  }

  row(item) {
    return html("li", this.lighting([item]),
      swatch(item.colour), html("bdi", {}, item.found.label), item.found.score.toFixed(2));
  }

  // Text, with a mark around each stretch that has the same boxes. Spans count code points.
  caption(items) {
    const characters = [...(this.reply.caption ?? "")];
    const spans = (item) => item.found.spans ?? [];
    const edges = [...new Set([0, characters.length, ...items.flatMap(spans).flat()])].sort((a, b) => a - b);
    return edges.slice(1).map((end, i) => {
      const text = characters.slice(edges[i], end).join("");
      const owners = items.filter((item) => spans(item).some(([a, b]) => a < end && b > edges[i]));
      if (!owners.length) return text;
      return html("mark", { style: { "--colour": owners[0].colour }, ...this.lighting(owners) }, text);
    });
  }

  // The properties with which an element lights these items: under a pointer, a finger or the focus.
  lighting(items) {
    const off = () => document.querySelectorAll(".lit").forEach((x) => x.classList.remove("lit"));
    const on = ({ currentTarget }) => {
      off();
      const elements = items.flatMap(({ box, row, mask }) => [box, row, mask]);
      for (const element of [currentTarget, ...elements]) element.classList.add("lit");
    };
    return { tabindex: 0, onmouseenter: on, onfocus: on, onmouseleave: off, onblur: off };
  }
}
