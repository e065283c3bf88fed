// All text from the user or the model goes into the page through `append` or `textContent`, so it stays text.
const byId = (id) => document.getElementById(id);
const MOST_LABELS = 10;
let about;
let messages = [];
let running = new AbortController();

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function box(parent, ...children) {
  const made = element("div", ...children);
  made.dir = "auto";
  return byId(parent).appendChild(made);
}

async function ask(route, body) {
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${byId("key").value}` },
    body: body && JSON.stringify(body),
    signal: running.signal,
  });
  byId("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function predict(inputs, options) {
  return (await (await ask("predict", { inputs, ...options })).json()).outputs;
}

// Adds each piece of a streamed answer to the element.
async function stream(route, body, into) {
  const response = await ask(route, { ...body, stream: true });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unfinished + part.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((each) => each !== "data: [DONE]")) {
      const { choices, error } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      into.append(choices[0].text ?? choices[0].delta.content);
    }
  }
}

function showShares(shares) {
  for (const [name, share] of shares.sort((a, b) => b[1] - a[1]).slice(0, MOST_LABELS)) {
    const meter = element("meter");
    meter.value = share;
    box("result", meter, `${name} ${(100 * share).toFixed(1)}%`);
  }
}

function showSpans(text, spans) {
  const letters = [...text]; // Offsets count code points, and a string's indices don't.
  const shown = box("result");
  let done = 0;
  for (const span of spans) {
    shown.append(letters.slice(done, span.start).join(""), element("mark", span.text, element("small", span.label)));
    done = span.end;
  }
  shown.append(letters.slice(done).join(""));
}

const uses = {
  async predict(text) {
    const input = about.texts > 1 ? [text, byId("second").value] : text;
    const [result] = await predict([input], { probabilities: about.has_probabilities });
    const spans = result?.entities ?? result?.words;
    if (result?.probabilities) {
      box("result", element("b", result.label ?? (result.labels.join(", ") || "No label")));
      showShares(Object.entries(result.probabilities));
    } else if (result?.masks) {
      box("result", result.text);
      result.masks.forEach((mask) => showShares(mask.map((each) => [each.token, each.probability])));
    } else if (Array.isArray(spans)) {
      showSpans(text, spans);
    } else {
      box("result", typeof result === "string" ? result : JSON.stringify(result, null, 2));
    }
  },

  async vectors(text) {
    const [first] = await predict([text], { prompt_name: "query" });
    const [second] = await predict([byId("second").value], { prompt_name: "document" });
    const dot = (a, b) => a.reduce((sum, each, place) => sum + each * b[place], 0);
    const cosine = dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));
    box("result", `Similarity ${cosine.toFixed(3)}`);
  },

  async rewrite(text) {
    const [source_language, target_language] = about.directions[byId("direction").selectedIndex] ?? [];
    const sliders = [...byId("controls").querySelectorAll("input")];
    const control = Object.fromEntries(sliders.map((slider) => [slider.name, slider.valueAsNumber]));
    box("result", ...(await predict([text], { source_language, target_language, control })));
  },

  async complete(text) {
    await stream("v1/completions", { prompt: text }, box("result", element("b", text)));
  },

  async converse(text) {
    const asked = [...messages, { role: "user", content: text }];
    box("turns", text).className = "user";
    byId("text").value = "";
    const reply = box("turns");
    try {
      await stream("v1/chat/completions", { messages: asked }, reply);
    } finally {
      if (reply.textContent) messages = [...asked, { role: "assistant", content: reply.textContent }];
    }
  },
};

function slider(name, value) {
  const shown = element("span", value.toFixed(2));
  const input = Object.assign(element("input"), { type: "range", name, min: 0, max: 2, step: 0.05, value });
  input.oninput = () => (shown.textContent = input.valueAsNumber.toFixed(2));
  return element("label", `${name.replace("_", " ")} `, shown, input);
}

async function start() {
  about = await (await ask("about")).json();
  document.title = `${about.name} - lmkiln`;
  byId("name").textContent = about.name;
  byId("text").placeholder = about.example;
  byId("pair").hidden = about.texts < 2;
  byId("restart").hidden = about.use !== "converse";
  byId("languages").hidden = about.directions.length < 2;
  byId("direction").replaceChildren(...about.directions.map((each) => element("option", each.filter(Boolean).join(" to "))));
  byId("controls").replaceChildren(...Object.entries(about.controls).map((each) => slider(...each)));
  byId("form").hidden = false;
}

// Does the work, and shows that it is busy and what goes wrong.
async function attempt(event, work) {
  event?.preventDefault();
  running = new AbortController();
  byId("error").textContent = "";
  byId("result").replaceChildren();
  byId("run").disabled = true;
  byId("stop").hidden = false;
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
  }
  byId("run").disabled = false;
  byId("stop").hidden = true;
}

byId("unlock").onsubmit = (event) => attempt(event, start);
byId("form").onsubmit = (event) => attempt(event, () => uses[about.use](byId("text").value));
byId("stop").onclick = () => running.abort();
byId("restart").onclick = () => {
  messages = [];
  byId("turns").replaceChildren();
};
attempt(null, start);
