// Markdown for text that nobody vouches for. It makes elements and text nodes and never parses
// HTML, loads nothing, and keeps nesting and backtracking bounded whatever the text is.

const MAX_NESTING = 12;
const MAX_COLUMNS = 64;

function element(tag, children = []) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  return node;
}

// Spans

const SPAN = new RegExp(
  [
    /\\(?<escaped>[!#*+\-.<>_`|~$])/, // a backslash before a bracket is most likely TeX's
    /(?<ticks>`+)/,
    /(?<marks>\*+|_+|~+)/,
    /!?\[(?<label>[^[\]\n]*)\]\((?<target>(?:[^\s()[]|\([^\s()[]*\))+)(?: "[^"[\n]*")?\)/,
    /(?<address>https?:\/\/[^\s<>`*]*[^\s<>`*.,:;!?'")\]_~])/,
  ].map((part) => part.source).join("|"),
  "g",
);
const SAFE_TARGET = /^(https?:\/\/|mailto:)/i;
const EMPHASIS = { "*": ["em"], "**": ["strong"], "***": ["em", "strong"], "~~": ["del"] };

// An image is a link too, since loading one would send a request wherever the model says.
function link(children, target) {
  const attributes = { href: target, title: target, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(element("a", children), attributes);
}

function spans(text, inLink = false) {
  const nodes = [];
  const openers = []; // marks that wait for their pair, with their places in `nodes`
  const unclosedTicks = new Set();
  const pattern = new RegExp(SPAN);

  function code(ticks) {
    const closing = new RegExp("(?<!`)`{" + ticks.length + "}(?!`)", "g");
    closing.lastIndex = pattern.lastIndex;
    const found = !unclosedTicks.has(ticks) && closing.exec(text);
    if (!found) {
      unclosedTicks.add(ticks);
      return ticks;
    }
    const inside = text.slice(pattern.lastIndex, found.index);
    pattern.lastIndex = closing.lastIndex;
    return element("code", [inside]);
  }

  function emphasis(marks, before = " ", after = " ") {
    const tags = EMPHASIS[marks.replaceAll("_", "*")];
    if (!tags) return marks;
    const inner = openers.at(-1)?.marks;
    if (marks.length === 3 && inner?.[0] === marks[0] && inner !== marks && /\S/.test(before)) {
      nodes.push(emphasis(inner, before)); // it closes two at once, as in **a *b***
      return emphasis(marks.slice(inner.length), before, after);
    }
    // Single marks inside a word are text, as in snake_case and 2*3*4.
    const joins = (character) => (marks[0] === "_" || marks === "*") && /\w/.test(character);
    const opener = openers.findLastIndex((open) => open.marks === marks);
    if (opener >= 0 && /\S/.test(before) && !joins(after)) {
      const inside = nodes.splice(openers.splice(opener)[0].place).slice(1);
      return tags.reduce((children, tag) => [element(tag, children)], inside)[0];
    }
    if (/\S/.test(after) && !joins(before)) openers.push({ marks, place: nodes.length });
    if (openers.length > MAX_NESTING) openers.shift();
    return marks;
  }

  let done = 0;
  for (let match; (match = pattern.exec(text)); done = pattern.lastIndex) {
    const { escaped, ticks, marks, label, target, address } = match.groups;
    nodes.push(text.slice(done, match.index));
    let node = escaped ?? match[0];
    if (ticks) node = code(ticks);
    if (marks) node = emphasis(marks, text[match.index - 1], text[pattern.lastIndex]);
    if (target && SAFE_TARGET.test(target)) node = link(spans(label || target, true), target);
    if (address && !inLink) node = link([address], address);
    nodes.push(node);
  }
  nodes.push(text.slice(done));
  return nodes;
}

// Blocks. A reader looks at the block that starts at lines[start]. If that is of its kind, it
// gives the line after it and a function that builds it.

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) ++end;
  return end;
}

// One that is not closed yet runs to the end of the text.
function readFence(lines, start) {
  const [, indent, fence] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.startsWith(fence) && line === fence[0].repeat(line.length);
  const last = endOfRun(lines, start + 1, (line) => !closes(line.trim()));
  const code = () => lines.slice(start + 1, last).map((line) => dedent(line, indent.length));
  return { end: last + 1, build: () => element("pre", [element("code", [code().join("\n")])]) };
}

function readHeading(lines, start) {
  const [, marks, title] = HEADING.exec(lines[start]) ?? [];
  if (!marks) return null;
  return { end: start + 1, build: () => element(`h${Math.min(marks.length + 1, 6)}`, spans(title)) };
}

function readRule(lines, start) {
  return RULE.test(lines[start]) ? { end: start + 1, build: () => element("hr") } : null;
}

function readQuote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  const inside = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start ? { end, build: () => nest("blockquote", inside(), depth) } : null;
}

// Whatever is indented belongs to the item above, since models seldom count their spaces.
function readList(lines, start, depth) {
  const [, indent, number] = ITEM.exec(lines[start]) ?? [];
  if (indent === undefined) return null;
  const isInner = (line) => isBlank(line) || indentOf(line) > indent.length + 1;
  const items = [];
  let end = start;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && !item[2] === !number; ) {
    const first = end;
    const width = item[0].length;
    end = endOfRun(lines, first + 1, isInner);
    const rest = lines.slice(first + 1, end).map((line) => dedent(line, width));
    items.push([lines[first].slice(width), ...rest]);
  }
  const build = () => {
    const list = element(number ? "ol" : "ul", items.map((item) => nest("li", item, depth)));
    return number ? Object.assign(list, { start: Number(number) }) : list;
  };
  return { end, build };
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// The cells under a table's head, such as "---:", or null if no table starts here.
function tableRuler(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const ruler = cellsOf(lines[start + 1]);
  return ruler.length <= MAX_COLUMNS && ruler.every((cell) => /^:?-+:?$/.test(cell)) ? ruler : null;
}

function readTable(lines, start) {
  const ruler = tableRuler(lines, start);
  if (!ruler) return null;
  const end = endOfRun(lines, start, (line) => line.includes("|"));
  const cell = (tag, text, rule = "") => {
    const className = !rule.endsWith(":") ? "" : rule.startsWith(":") ? "center" : "right";
    return Object.assign(element(tag, spans(text)), { className });
  };
  const row = (tag, line) => element("tr", cellsOf(line).map((text, i) => cell(tag, text, ruler[i])));
  const body = () => lines.slice(start + 2, end).map((line) => row("td", line));
  return { end, build: () => element("table", [row("th", lines[start]), ...body()]) };
}

function readParagraph(lines, start) {
  const startsBlock = (line, at) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line)) || tableRuler(lines, at);
  const end = endOfRun(lines, start + 1, (line, at) => !isBlank(line) && !startsBlock(line, at));
  return { end, build: () => element("p", spans(lines.slice(start, end).join("\n"))) };
}

const READERS = [readFence, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function readBlocks(lines, depth) {
  const blocks = [];
  for (let start = 0; (start = endOfRun(lines, start, isBlank)) < lines.length; ) {
    let block;
    READERS.some((read) => (block = read(lines, start, depth)));
    blocks.push({ source: lines.slice(start, block.end).join("\n"), build: block.build });
    start = block.end;
  }
  return blocks;
}

function nest(tag, lines, depth) {
  if (depth === MAX_NESTING) return element(tag, [lines.join("\n")]);
  return element(tag, readBlocks(lines, depth + 1).map((block) => block.build()));
}

// Gives a function that shows a text in `parent`. As the text grows, blocks that stay the same
// keep their elements, and so a reader keeps a selection or a scrolled code block.
function markdownView(parent) {
  let shown = [];
  return (text) => {
    const blocks = readBlocks(text.split(/\r\n|[\r\n]/), 0);
    const same = endOfRun(blocks, 0, (block, at) => block.source === shown[at]?.source);
    for (let count = shown.length; count > same; --count) parent.lastChild.remove();
    for (const block of blocks.slice(same)) parent.append(block.build());
    shown = blocks;
  };
}
