// The conversation. It follows markdown.js in one script, and calls only this server's public API,
// by relative paths so that a proxy may put it under a prefix.

const POLL_MS = 1000;
const LEAST_TIMED_MS = 200; // chunks arrive in bursts, so a shorter time gives no true rate
const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const count = new Intl.NumberFormat("en").format;

let key = ""; // never stored, so it ends with the tab
let model = null;
let messages = [];
let running = null; // the AbortController of the reply that is being written

function showProblem(text) {
  page.problem.textContent = text;
  page.problem.hidden = !text;
}

function showContext(tokens) {
  page.context.textContent = `Context ${count(tokens)} / ${count(model.max_model_len)}`;
}

function setRunning(controller) {
  running = controller;
  page.send.hidden = Boolean(running);
  page.stop.hidden = !running;
  page.turns.ariaBusy = Boolean(running);
}

function setLocked(locked) {
  page.unlock.hidden = !locked;
  page.compose.hidden = locked;
  (locked ? page.key : page.message).focus();
}

function setMessage(text) {
  page.message.value = text;
  fitMessage();
}

function fitMessage() {
  const box = page.message;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

// The server

// A header's characters are bytes.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${asHeader(key)}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) setLocked(true);
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the reply was complete.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function connect() {
  try {
    [model] = (await (await call("v1/models")).json()).data;
  } catch (error) {
    if (error.status === 401) return showProblem(key && "The server does not accept that key.");
    showProblem(error.message);
    return setTimeout(connect, POLL_MS);
  }
  page.model.title = model.id;
  page.model.textContent = model.id.split("/").findLast(Boolean);
  page.send.disabled = false;
  if (messages.length === 0) showContext(0);
  showProblem("");
  setLocked(false);
  showCacheUse();
}

// Goes on for as long as any request holds pages or this tab waits for a reply.
let cacheTimer;
async function showCacheUse() {
  const metrics = await call("metrics").then((response) => response.text()).catch(() => "");
  const share = Number(/^vllm:kv_cache_usage_perc.* (\S+)$/m.exec(metrics)?.[1]);
  const percent = share > 0 && share < 0.001 ? "<0.1" : (100 * share).toFixed(1);
  page.cache.textContent = Number.isNaN(share) ? "" : `KV cache ${percent}%`;
  clearTimeout(cacheTimer);
  if (running || share > 0) cacheTimer = setTimeout(showCacheUse, POLL_MS);
}

// A question and its reply

const ENDINGS = { length: "cut off at the limit", repetition: "cut off in a loop", stopped: "stopped" };

class Exchange {
  answer = "";
  reasoning = "";
  ending = null;
  #frame = 0;

  constructor(question) {
    this.node = page.exchange.content.firstElementChild.cloneNode(true);
    this.#part(".question").textContent = question;
    this.showAnswer = markdownView(this.#part(".answer"));
    page.turns.append(this.node);
    page.scroller.scrollTop = page.scroller.scrollHeight;
  }

  take({ choices: [choice], usage }) {
    this.answer += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning ?? "";
    this.ending = choice.finish_reason;
    this.usage = usage;
    this.latest = { time: performance.now(), tokens: usage.completion_tokens };
    if (!this.first?.tokens) this.first = this.latest;
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const { scroller } = page;
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;

    this.#part(".reasoning").hidden = !this.reasoning.trim();
    this.#part("summary").textContent = this.answer || this.ending ? "Reasoning" : "Thinking…";
    const thoughts = this.#part(".reasoning div");
    const news = this.reasoning.trim().slice(thoughts.textContent.length);
    if (news) thoughts.append(news);
    this.showAnswer(this.answer);
    this.#part(".rates").textContent = this.#rates().filter(Boolean).join(" · ");
    if (this.usage && this.node.isConnected) showContext(this.usage.total_tokens);

    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }

  // The rate leaves out the wait for the first token, which is the prompt's time.
  #rates() {
    if (!this.usage) return [ENDINGS[this.ending]];
    const { completion_tokens, prompt_tokens, prompt_tokens_details } = this.usage;
    const time = this.latest.time - this.first.time;
    const rate = (1000 * (this.latest.tokens - this.first.tokens)) / time;
    return [
      time >= LEAST_TIMED_MS && `${rate < 100 ? rate.toFixed(1) : count(Math.round(rate))} tok/s`,
      `${count(completion_tokens)} ${completion_tokens === 1 ? "token" : "tokens"}`,
      `prompt ${Math.floor((100 * prompt_tokens_details.cached_tokens) / prompt_tokens)}% cached`,
      ENDINGS[this.ending],
    ];
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}

async function ask(question) {
  const conversation = messages; // "New chat" replaces the list meanwhile
  const asked = { role: "user", content: question };
  const exchange = new Exchange(question);
  setRunning(new AbortController());
  const { signal } = running;
  showProblem("");
  try {
    const body = JSON.stringify({
      messages: [...conversation, asked],
      stream: true,
      stream_options: { continuous_usage_stats: true },
    });
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    showCacheUse();
    for await (const chunk of readChunks(response)) exchange.take(chunk);
  } catch (error) {
    exchange.ending = "stopped";
    if (!signal.aborted) showProblem(error.message);
  }
  setRunning(null);
  if (conversation !== messages) return;

  const { answer, reasoning, ending } = exchange;
  if (ending === "stopped" && !answer && !reasoning) {
    // Nothing was said, so the question goes back to where it can be changed and sent again.
    exchange.node.remove();
    return setMessage([question, page.message.value].filter(Boolean).join("\n\n"));
  }
  conversation.push(asked, { role: "assistant", content: answer, reasoning: reasoning || null });
  exchange.draw();
}

page.compose.onsubmit = (event) => {
  event.preventDefault();
  const question = page.message.value;
  if (running || !model || !question.trim()) return;
  setMessage("");
  page.message.focus();
  ask(question);
};
page.unlock.onsubmit = (event) => {
  event.preventDefault();
  key = page.key.value.trim();
  page.key.value = "";
  connect();
};
page.message.oninput = fitMessage;
page.message.onkeydown = (event) => {
  // An input method takes Enter to confirm a word, which Safari reports only by this code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  page.compose.requestSubmit();
};
page.stop.onclick = () => {
  running?.abort();
  page.message.focus();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
page.clear.onclick = () => {
  running?.abort();
  messages = [];
  page.turns.replaceChildren();
  if (model) showContext(0);
  showProblem("");
  page.message.focus();
};

page.message.focus();
connect();
