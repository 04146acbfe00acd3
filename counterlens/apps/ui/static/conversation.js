// The client of one conversation. The server holds its content, and the tab's session storage holds only its ID.
import { sendRequest } from "./http.js";

const STORAGE_KEY = "counterlens-conversation";
const RECONNECT_DELAY_MS = 1000;
const HEARTBEAT_TIMEOUT_MS = 30_000;

export class Conversation {
  #eventSource;
  #reconnectTimer;
  #latestUploads = [];

  /** `onUpdate` receives each event of the server. `onConnectionChange` receives whether it can be reached. */
  constructor({ onUpdate, onConnectionChange }) {
    this.onUpdate = onUpdate;
    this.onConnectionChange = onConnectionChange;
  }

  get url() {
    if (!sessionStorage.getItem(STORAGE_KEY)) {
      // crypto.randomUUID() is missing from pages that are served over HTTP to other machines.
      const bytes = crypto.getRandomValues(new Uint8Array(16));
      sessionStorage.setItem(STORAGE_KEY, Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(""));
    }
    return `conversations/${sessionStorage.getItem(STORAGE_KEY)}`;
  }

  /** Receive updates until no answer is pending. Idle tabs hold no connection, since a browser allows six per host. */
  subscribe() {
    this.#unsubscribe();
    this.#eventSource = new EventSource(`${this.url}/events`);
    this.#eventSource.onmessage = ({ data }) => {
      const update = JSON.parse(data);
      clearTimeout(this.#reconnectTimer);
      if (update.isRunning) this.#reconnectTimer = setTimeout(() => this.#reconnect(), HEARTBEAT_TIMEOUT_MS);
      else this.#unsubscribe();
      this.onConnectionChange(true);
      this.onUpdate(update);
    };
    this.#eventSource.onerror = () => this.#reconnect();
  }

  async uploadFile(file) {
    const upload = await sendRequest("PUT", `${this.url}/uploads?${new URLSearchParams({ name: file.name })}`, file);
    return { ...upload, file };
  }

  /** Ask about `uploads`, or about the previous question's if there are none. Returns the turn's ID. */
  async askQuestion(question, uploads, settings) {
    if (uploads.length === 0) uploads = this.#latestUploads;
    const body = { question, uploads: uploads.map((upload) => upload.digest), ...settings };
    let turn;
    try {
      turn = await sendRequest("POST", `${this.url}/turns`, body);
    } catch (error) {
      if (error.status !== 410) throw error;
      for (const { file } of uploads) await this.uploadFile(file); // The server was restarted.
      turn = await sendRequest("POST", `${this.url}/turns`, body);
    }
    this.#latestUploads = uploads;
    this.subscribe();
    return turn.id;
  }

  async redoAnswer(turnUrl, changes) {
    await sendRequest("POST", `${turnUrl}/redo`, changes);
    this.subscribe();
  }

  async cancelRuns() {
    await sendRequest("DELETE", `${this.url}/runs`);
  }

  async reset() {
    const previousUrl = this.url;
    sessionStorage.removeItem(STORAGE_KEY);
    this.#latestUploads = [];
    this.subscribe();
    await sendRequest("DELETE", previousUrl);
  }

  #reconnect() {
    this.#unsubscribe();
    this.onConnectionChange(false);
    this.#reconnectTimer = setTimeout(() => this.subscribe(), RECONNECT_DELAY_MS);
  }

  #unsubscribe() {
    this.#eventSource?.close();
    clearTimeout(this.#reconnectTimer);
  }
}
