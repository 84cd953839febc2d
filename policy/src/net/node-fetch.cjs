// Has Node's `fetch` follow the proxy variables. Nothing is loaded until `fetch` is called, and a program's own proxy
// or mock is left alone. Every Node in a cell runs this, so an old one must be able to parse it.
'use strict';

const dispatcher = () =>
  globalThis[Symbol.for('undici.globalDispatcher.2')] || globalThis[Symbol.for('undici.globalDispatcher.1')];
const diverted = new WeakSet();

const bare = (hostname) => hostname.replace(/^\[|\]$/g, '');

function proxyFor({ protocol, hostname }) {
  const exempt = (process.env.no_proxy || '').split(',').map((name) => name.trim().replace(/^\./, ''));
  const isExempt = exempt.some((name) => name === '*' || `.${bare(hostname)}`.endsWith(`.${name}`));
  return !isExempt && process.env[protocol.replace(':', '_proxy')];
}

function tunnel({ protocol, host }, done) {
  const url = new URL(`${protocol}//${host}`);
  const [secure, name] = [protocol === 'https:', bare(url.hostname)];
  const path = `${url.hostname}:${url.port || (secure ? 443 : 80)}`;
  const request = require('http').request(proxyFor(url), { method: 'CONNECT', path, agent: false });
  request.on('error', done).end();
  request.on('connect', ({ statusCode, statusMessage }, socket) => {
    if (statusCode !== 200) {
      socket.destroy();
      return done(new Error(`the proxy says ${statusCode} ${statusMessage}`));
    }
    if (!secure) return done(null, socket);
    const servername = require('net').isIP(name) ? undefined : name;
    const session = require('tls').connect({ socket, host: name, servername, ALPNProtocols: ['http/1.1'] });
    session.once('error', done).once('secureConnect', () => done(null, session.off('error', done)));
  });
}

function divert(agent) {
  if (!agent || agent.constructor.name !== 'Agent' || diverted.has(agent)) return;
  diverted.add(agent);
  const [direct, tunnels] = [agent.dispatch.bind(agent), new agent.constructor({ connect: tunnel })];
  agent.dispatch = (request, handler) =>
    proxyFor(new URL(request.origin)) ? tunnels.dispatch(request, handler) : direct(request, handler);
}

if (typeof fetch === 'function') {
  const original = fetch;
  globalThis.fetch = function fetch(input, init = undefined) {
    // Naming one of its classes loads the client, which makes the dispatcher.
    void globalThis.Headers;
    divert(dispatcher());
    return original(input, init);
  };
}

// This Node is about to read the variables itself, and to warn that doing so is experimental.
if (process.env.NODE_USE_ENV_PROXY && parseInt(process.versions.node) === 22) {
  for (const print of process.listeners('warning')) {
    process.off('warning', print).once('warning', (warning) => {
      process.on('warning', print);
      if (warning.code !== 'UNDICI-EHPA') print(warning);
    });
  }
}
