import { execFile } from 'node:child_process';
import { readFile, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { createOwnedFolder } from './owned.js';
import { LOOPBACK } from './ports.js';

const NEW_CERTIFICATE = 'req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'.split(' ');

/**
 * A new private CA with one server and one client certificate, all as PEM text.
 * `clientName` is the client's common name; `serverNames` are the server's subject alternative names.
 */
export async function createCertificates({
  clientName = 'guest',
  serverNames = ['DNS:localhost', `IP:${LOOPBACK}`],
} = {}) {
  const folder = await createOwnedFolder(join(tmpdir(), 'warren-certificates-'));
  const read = (name) => readFile(join(folder.path, name), 'utf8');

  async function issue(file, commonName, extensions, signer = ['-CA', 'ca.pem', '-CAkey', 'ca.key']) {
    const subject = ['-subj', `/CN=${commonName}`, ...extensions.flatMap((extension) => ['-addext', extension])];
    const files = ['-config', 'openssl.cnf', '-out', `${file}.pem`, '-keyout', `${file}.key`];
    await promisify(execFile)('openssl', [...NEW_CERTIFICATE, ...subject, ...signer, ...files], { cwd: folder.path });
    return { cert: await read(`${file}.pem`), key: await read(`${file}.key`) };
  }

  try {
    // The machine's own configuration would mark every certificate as a CA.
    await writeFile(join(folder.path, 'openssl.cnf'), '');
    const ca = await issue('ca', 'Test CA', ['basicConstraints=critical,CA:TRUE', 'keyUsage=critical,keyCertSign'], []);
    return {
      ca: ca.cert,
      server: await issue('server', 'Test server', ['extendedKeyUsage=serverAuth', `subjectAltName=${serverNames}`]),
      client: await issue('client', clientName, ['extendedKeyUsage=clientAuth']),
    };
  } finally {
    await folder.remove();
  }
}
