// The clip list: search, sorting, pagination and playback. User text only becomes text nodes.
"use strict";

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const [searchInput, fieldSelect, tagSelect, sortSelect, list] =
  ["search", "field", "show", "sort", "list"].map(getElement);
// A page with queries lists those. Each refers to its clips by their rows in the other columns.
const hasQueries = data.queries.length > 0;
const PAGE_SIZE = hasQueries ? 5 : 20;
const allRows = (hasQueries ? data.queries : data.names).map((_, row) => row);
const getClipRow = (row) => (hasQueries ? data.queries[row].clip : row);
const tags = data.tags.map((tag) => {
  const clipRows = new Set(tag.rows);
  return { ...tag, clipRows, rows: new Set(allRows.filter((row) => clipRows.has(getClipRow(row)))) };
});
const hasAudio = data.directories.length > 0;
const formatCount = (count) => count.toLocaleString("en");
let matchingRows, highlightPattern, pageIndex;

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}
const createNote = (text, className = "") => createElement("p", { className: `note ${className}` }, text);

// Sorting

function createNumberComparator(values, sign) {
  const isMissing = (row) => values[row] === null;
  return (a, b) => isMissing(a) - isMissing(b) || sign * (values[a] - values[b]);
}

const collator = new Intl.Collator(undefined, { numeric: true });
const ranks = data.queries.map((query) => query.rank);
const sortOrders = hasQueries ? [
  { label: "As listed", compare: (a, b) => a - b },
  { label: "Best rank first", compare: createNumberComparator(ranks, 1) },
  { label: "Worst rank first", compare: createNumberComparator(ranks, -1) },
] : [
  ...data.scores.flatMap(([metric, values]) => [
    { label: `${metric}, highest first`, compare: createNumberComparator(values, -1), metric },
    { label: `${metric}, lowest first`, compare: createNumberComparator(values, 1), metric },
  ]),
  { label: "As listed", compare: (a, b) => a - b },
  { label: "Name", compare: (a, b) => collator.compare(data.names[a], data.names[b]) },
];
if (!hasQueries && data.durations.some((duration) => duration !== null)) {
  sortOrders.push({ label: "Longest first", compare: createNumberComparator(data.durations, -1) });
  sortOrders.push({ label: "Shortest first", compare: createNumberComparator(data.durations, 1) });
}

// Search

const hasAudioColumn = hasAudio && !data.predictedAudio;
const hasPredictions = data.predictions.length > 0;
const nameField = {
  label: "File names",
  // The second line splits camel case, so that "rain" matches "HeavyRain.wav".
  getText: (row) => {
    const name = data.names[getClipRow(row)];
    return `${name}\n${name.replace(/(\p{Ll})(\p{Lu})/gu, "$1 $2")}`;
  },
};
const captionField = {
  label: hasPredictions ? "References" : "Captions",
  getText: (row) => data.captions[row].join("\n"),
};
const predictionField = { label: "Predictions", getText: (row) => data.predictions[row] };
const queryField = { label: "Queries", getText: (row) => data.queries[row].text };
const columnFields = hasQueries
  ? [queryField, nameField]
  : [...(hasPredictions ? [predictionField] : []), captionField, nameField];
const searchFields = [
  { label: "All fields", getText: (row) => columnFields.map((field) => field.getText(row)).join("\n") },
  ...columnFields,
];

const buildScriptClass = (scripts) => scripts.split(" ").map((script) => `\\p{sc=${script}}`).join("");
// These scripts have no spaces between words. U+30FC is the kana length mark.
const UNSPACED = `[${buildScriptClass("Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan")}\\u30fc]`;
const UNSPACED_PATTERN = new RegExp(UNSPACED, "u");
// These scripts join articles, prepositions or compounds to the start of a word.
const PREFIXING_PATTERN = new RegExp(`[${buildScriptClass("Arabic Hebrew Hangul")}]`, "u");

// The accented forms of each lowercase Latin and Greek letter.
const accentedForms = new Map();
for (let codePoint = 0xc0; codePoint < 0x2000; codePoint++) {
  const letter = String.fromCodePoint(codePoint), [base, accent] = letter.normalize("NFD");
  if (accent && /[\p{sc=Latin}\p{sc=Greek}]/u.test(letter)) {
    accentedForms.set(base.toLowerCase(), (accentedForms.get(base.toLowerCase()) ?? "") + letter);
  }
}

// A pattern for the characters that continue a word next to `character`; null if none does.
function getContinuationPattern(character) {
  if (UNSPACED_PATTERN.test(character)) return null;
  if (/\p{N}/u.test(character)) return "\\p{N}";
  return /[\p{L}\p{M}]/u.test(character) ? `(?!${UNSPACED})[\\p{L}\\p{M}]` : null;
}

// A term matches from the start of a word, and its unaccented letters match accented ones.
// A quoted term matches whole words, with the accents as typed.
function buildTermPattern(term, isQuoted) {
  const characters = [...term];
  const literal = characters.map((character) => {
    const forms = !isQuoted && accentedForms.get(character.toLowerCase());
    return forms ? `[${character}${forms}]` : character.replace(/[\\^$.*+?()[\]{}|]/, "\\$&");
  }).join("").replace(/\s+/g, "[^\\S\\n]+");
  const before = (isQuoted || !PREFIXING_PATTERN.test(characters[0])) && getContinuationPattern(characters[0]);
  const after = isQuoted && getContinuationPattern(characters.at(-1));
  // The lookbehind follows the literal, so that it is evaluated only at matches.
  return literal + (before ? `(?<!${before}${literal})` : "") + (after ? `(?!${after})` : "");
}

function parseQuery(query) {
  return [...query.normalize().matchAll(/["“]([^"”]*)["”]|\S+/g)].flatMap(([token, phrase]) => {
    const term = (phrase ?? token).trim();
    return term ? [buildTermPattern(term, phrase !== undefined)] : [];
  });
}

function filterRows() {
  const order = sortOrders[sortSelect.selectedIndex], tag = tags[tagSelect.selectedIndex - 1];
  const field = searchFields[fieldSelect.selectedIndex], patterns = parseQuery(searchInput.value);
  order.rows ??= [...allRows].sort(order.compare);
  matchingRows = tag ? order.rows.filter((row) => tag.rows.has(row)) : order.rows;
  for (const pattern of patterns) {
    field.texts ??= allRows.map((row) => field.getText(row).normalize());
    const term = new RegExp(pattern, "iu");
    matchingRows = matchingRows.filter((row) => term.test(field.texts[row]));
  }
  highlightPattern = patterns.length ? new RegExp(`(${patterns.join("|")})`, "iu") : null;
}

// Playback

const getPlayers = () => [...list.querySelectorAll("audio")];

// Browsers apply the end of a `#t=` fragment late, and only on the first playback.
function confineToSegment(audio, start, end) {
  let timer;
  const checkPosition = () => {
    clearTimeout(timer);
    const remainingSeconds = (end ?? Infinity) - audio.currentTime;
    if (remainingSeconds <= 0.005 || audio.ended) {
      audio.pause();
      if (audio.currentTime > start) audio.currentTime = start;
    } else if (audio.currentTime < start - 0.05 && start < audio.duration) {
      audio.currentTime = start;
    } else if (!audio.paused && end !== null) {
      timer = setTimeout(checkPosition, (1000 * remainingSeconds) / audio.playbackRate);
    }
  };
  for (const type of ["playing", "timeupdate"]) audio.addEventListener(type, checkPosition);
}

// Chromium dispatches no key events while a built-in control, such as Play, has the focus.
function keepKeyboardFocus(audio) {
  const focusHost = () => {
    if (document.activeElement !== audio) return;
    audio.blur();
    audio.focus({ preventScroll: true });
  };
  for (const type of ["play", "pause", "seeked", "volumechange", "ratechange"]) {
    audio.addEventListener(type, focusHost);
  }
}

function describePlaybackError(preview) {
  if (preview.mp3) return "Cannot be played here: this browser cannot decode the embedded MP3.";
  return "Cannot be played here: the file is missing, corrupt, or in a format that this browser " +
    "does not support. " + (data.embedAudio
    ? "Raise --audio-minutes to embed more clips in the page."
    : "--embed-audio embeds audio in the page.");
}

function createPlayer(row, preview, clips) {
  const fileName = encodeURIComponent(clips.fileNames[row] ?? clips.names[row].split("/").pop());
  const segment = !preview.mp3 && clips.segments[row];
  const fragment = segment ? `#t=${segment.filter((time) => time !== null).map((time) => time.toFixed(3))}` : "";
  const urls = preview.mp3
    ? [preview.mp3]
    : clips.directories[clips.directoryIndices[row]].map((url) => url + fileName + fragment);
  const audio = createElement("audio", { controls: true, preload: "metadata", src: urls.shift() });
  audio.setAttribute("aria-label", clips.names[row]);
  audio.onerror = () => {
    if (urls.length) audio.src = urls.shift();
    else audio.replaceWith(createNote(describePlaybackError(preview)));
  };
  audio.onplay = () => getPlayers().forEach((other) => other === audio || other.pause());
  if (segment) confineToSegment(audio, ...segment);
  keepKeyboardFocus(audio);
  return audio;
}

// Rendering one clip

function createHighlighted(tagName, text, field, properties = {}) {
  const isSearched = fieldSelect.selectedIndex === 0 || searchFields[fieldSelect.selectedIndex] === field;
  const hasMatch = isSearched && highlightPattern?.test(text.normalize());
  const parts = hasMatch ? text.normalize().split(highlightPattern) : [text];
  const element = createElement(tagName, { ...properties, dir: "auto" });
  parts.forEach((part, index) => element.append(index % 2 ? createElement("mark", {}, part) : part));
  return element;
}

function formatDuration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function formatScore(value) {
  if (value !== 0 && Math.abs(value) < 0.0005) return value.toExponential(1);
  return value.toFixed(value < 10 ? 3 : 1);
}

function createSpectrogram(row, preview, audio, clips) {
  const duration = clips.durations[row] ?? Infinity, seconds = Math.min(duration, data.excerptSeconds);
  const axes = `0–${+(preview.maxFrequency / 1000).toFixed(1)} kHz` +
    (duration > seconds ? `, first ${seconds} s` : "");
  const playhead = createElement("i");
  const image = createElement("img", { src: preview.spectrogram, alt: "Spectrogram" });
  if (audio) {
    const start = preview.mp3 ? 0 : clips.segments[row]?.[0] ?? 0;
    image.onclick = (event) => {
      audio.currentTime = start + (seconds * event.offsetX) / image.clientWidth;
      audio.focus();
      audio.play().catch(() => {}); // `onerror` reports the failure
    };
    const updatePlayhead = () => {
      playhead.style.left = `${(100 * (audio.currentTime - start)) / seconds}%`;
      if (!audio.paused) requestAnimationFrame(updatePlayhead);
    };
    audio.onplaying = audio.onseeked = updatePlayhead;
  }
  return createElement("div", { className: "spectrogram" }, image, createElement("span", {}, axes), playhead);
}

function createAudioElements(row, preview, clips = data) {
  if (clips.directoryIndices[row] === null) return [createNote(`No ${data.hasImages ? "image" : "audio"} here.`)];
  if (preview.error) return [createNote(preview.error, "error")];
  if (preview.thumbnail) return [createElement("img", { className: "thumbnail", src: preview.thumbnail, alt: clips.names[row] })];
  if (data.hasImages) return [createNote("No thumbnail. --spectrograms N embeds N of them.")];
  const audio = preview.isUnplayable && !preview.mp3 ? null : createPlayer(row, preview, clips);
  return [
    preview.spectrogram && createSpectrogram(row, preview, audio, clips),
    audio ?? createNote("Browsers cannot play this format."),
  ];
}

// The recording and the system's own audio, side by side.
function createAudioPair(row) {
  const sides = [["Synthesized", data.predictedAudio], ["Recording", data]];
  return createElement("div", { className: "comparison audio-pair" }, ...sides.map(([label, clips]) =>
    createElement("div", { className: "audio" }, createNote(label),
      ...createAudioElements(row, clips.previews[clips.previewIndices[row]] ?? {}, clips))));
}

function createScores(row) {
  const sortMetric = sortOrders[sortSelect.selectedIndex].metric;
  return createElement("p", { className: "note scores" }, ...data.scores.map(([metric, values]) =>
    values[row] !== null &&
    createElement(metric === sortMetric ? "strong" : "span", {}, `${metric} ${formatScore(values[row])}`)));
}

function createClipItem(row) {
  const preview = data.previews[data.previewIndices[row]] ?? {};
  const duration = data.durations[row], start = data.segments[row]?.[0];
  const details = [duration !== null && formatDuration(duration), start && `from ${start.toFixed(1)} s`, preview.format];
  const visibleTags = tags.filter((tag) => tag.kind !== "filter" && tag.clipRows.has(row));
  const heading = createElement("div", { className: "heading" },
    createHighlighted("h3", data.names[row], nameField),
    createElement("span", { className: "note" }, details.filter(Boolean).join(", ")),
    ...visibleTags.map((tag) => createElement("span", { className: `tag ${tag.kind}` }, tag.label)));
  let body = createElement("ul", {},
    ...data.captions[row].map((caption) => createHighlighted("li", caption, captionField)));
  if (hasPredictions) {
    const prediction = createHighlighted("p", data.predictions[row], predictionField, { className: "prediction" });
    body = createElement("div", { className: "comparison" },
      createElement("div", {}, createNote("Prediction"), prediction, createScores(row)),
      createElement("div", {}, createNote("References"), body));
  }
  return createElement("li", { className: "clip", tabIndex: -1 },
    hasAudioColumn && createElement("div", { className: "audio" }, ...createAudioElements(row, preview)),
    createElement("div", {}, heading, data.predictedAudio && createAudioPair(row), body));
}

// Rendering one query

function createHitItem(query, [row, score]) {
  const preview = data.previews[data.previewIndices[row]] ?? {};
  const isRelevant = row === query.clip;
  const heading = createElement("div", { className: "heading" },
    createElement("span", { className: "name", dir: "auto" }, data.names[row]),
    createElement("span", { className: "note" }, formatScore(score)),
    isRelevant && createElement("span", { className: "tag" }, "relevant"));
  return createElement("li", { className: isRelevant ? "relevant" : "" },
    hasAudio && createElement("div", { className: "audio" },
      ...createAudioElements(row, { ...preview, spectrogram: null })),
    createElement("div", {}, heading, createElement("p", { className: "note", dir: "auto" }, data.captions[row][0])));
}

function createQueryItem(queryRow) {
  const query = data.queries[queryRow], row = query.clip;
  const heading = createElement("div", { className: "heading" },
    createHighlighted("h3", query.text, queryField),
    createElement("span", { className: "tag" }, `rank ${formatCount(query.rank)}`),
    ...tags.filter((tag) => tag.kind !== "filter" && tag.clipRows.has(row))
      .map((tag) => createElement("span", { className: `tag ${tag.kind}` }, tag.label)));
  return createElement("li", { className: "clip", tabIndex: -1 },
    hasAudio && createElement("div", { className: "audio" },
      ...createAudioElements(row, data.previews[data.previewIndices[row]] ?? {})),
    createElement("div", {}, heading,
      createHighlighted("p", data.names[row], nameField, { className: "note" }),
      createElement("ol", { className: "hits" }, ...query.hits.map((hit) => createHitItem(query, hit)))));
}

// Pagination

const getPageCount = () => Math.max(1, Math.ceil(matchingRows.length / PAGE_SIZE));

function renderPage(requestedIndex) {
  const pageCount = getPageCount();
  pageIndex = Math.max(0, Math.min(Math.trunc(requestedIndex) || 0, pageCount - 1));
  // Browsers limit the number of players, and release one late unless its source is removed.
  for (const audio of getPlayers()) {
    audio.onerror = null;
    audio.removeAttribute("src");
    audio.load();
  }
  const offset = pageIndex * PAGE_SIZE, rows = matchingRows.slice(offset, offset + PAGE_SIZE);
  list.replaceChildren(...rows.map(hasQueries ? createQueryItem : createClipItem));
  const suffix = matchingRows.length < allRows.length ? ` found among ${formatCount(allRows.length)}` : "";
  getElement("status").textContent = rows.length
    ? `${formatCount(offset + 1)}–${formatCount(offset + rows.length)} of ${formatCount(matchingRows.length)}${suffix}`
    : `None${suffix}`;
  for (const pager of document.querySelectorAll(".pager")) {
    pager.hidden = pageCount === 1;
    Object.assign(pager.querySelector("input"), { max: pageCount, value: pageIndex + 1 });
    pager.querySelector(".pages").textContent = `of ${formatCount(pageCount)}`;
    // `disabled` would drop the keyboard focus.
    pager.querySelector(".previous").setAttribute("aria-disabled", pageIndex === 0);
    pager.querySelector(".next").setAttribute("aria-disabled", pageIndex === pageCount - 1);
  }
}

// State. It is stored in the URL's query string, as the fragment is used by the section links.

const controls = [searchInput, fieldSelect, tagSelect, sortSelect];
const getDefaultValue = (control) => control.options?.[0].value ?? "";
let renderedQueryString;

function saveState() {
  const url = new URL(location);
  const setParameter = (name, value, defaultValue) =>
    value === defaultValue ? url.searchParams.delete(name) : url.searchParams.set(name, value);
  for (const control of controls) setParameter(control.id, control.value, getDefaultValue(control));
  setParameter("page", pageIndex + 1, 1);
  try {
    history.replaceState(null, "", url);
  } catch {
    // A sandboxed frame cannot change its URL. The list still works.
  }
  renderedQueryString = location.search;
}

function restoreState() {
  if (location.search === renderedQueryString) return; // rendering again would stop playback
  renderedQueryString = location.search;
  const parameters = new URLSearchParams(location.search);
  for (const control of controls) {
    control.value = parameters.get(control.id) ?? getDefaultValue(control);
    if (control.selectedIndex === -1) control.selectedIndex = 0;
  }
  filterRows();
  renderPage(parameters.get("page") - 1);
}

function goToPage(index) {
  renderPage(index);
  saveState();
}

function applyControls() {
  filterRows();
  goToPage(0);
}

// Event handlers

function focusClip(item) {
  (item?.querySelector("audio") ?? item)?.focus({ preventScroll: true });
  item?.scrollIntoView({ block: "nearest" });
}

function moveFocus(step) {
  const current = document.activeElement.closest(".clip");
  if (!current) return focusClip(list.firstChild);
  const sibling = step > 0 ? current.nextSibling : current.previousSibling;
  if (sibling || pageIndex + step < 0 || pageIndex + step >= getPageCount()) return focusClip(sibling);
  goToPage(pageIndex + step);
  focusClip(step > 0 ? list.firstChild : list.lastChild);
}

document.querySelectorAll(".pager").forEach((pager, isBelowList) => {
  const changePage = (index) => {
    if (index === pageIndex) return;
    goToPage(index);
    if (!isBelowList) return;
    focusClip(list.firstChild);
    getElement("clips").scrollIntoView();
  };
  pager.querySelector(".previous").onclick = () => changePage(Math.max(pageIndex - 1, 0));
  pager.querySelector(".next").onclick = () => changePage(Math.min(pageIndex + 1, getPageCount() - 1));
  pager.querySelector("input").onchange = (event) => changePage(event.target.valueAsNumber - 1);
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target === searchInput && event.key === "Enter") focusClip(list.firstChild);
  else if (event.target.matches("input, select")) return;
  else if (event.key === "/") searchInput.focus(), searchInput.select();
  else if (event.key === "j" || event.key === "k") moveFocus(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});

for (const button of document.querySelectorAll("[data-word]")) {
  button.onclick = () => {
    searchInput.value = `"${button.dataset.word}"`;
    fieldSelect.value = captionField.label;
    applyControls();
    searchInput.focus({ preventScroll: true });
    getElement("clips").scrollIntoView();
  };
}

fieldSelect.append(...searchFields.map((field) => new Option(field.label)));
tagSelect.append(new Option(hasQueries ? "All queries" : "All clips", ""),
  ...tags.map((tag) => new Option(`${tag.label} (${formatCount(tag.rows.size)})`, tag.label)));
tagSelect.parentElement.hidden = !tags.length;
sortSelect.append(...sortOrders.map((order) => new Option(order.label)));
list.classList.toggle("no-audio", !hasAudioColumn);
searchInput.oninput = fieldSelect.onchange = tagSelect.onchange = sortSelect.onchange = applyControls;
addEventListener("popstate", restoreState);
restoreState();
