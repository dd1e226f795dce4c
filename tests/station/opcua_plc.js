// A PLC's side of the handshake, with node-opcua: node opcua_plc.js ADDRESS FOLDER [USER PASSWORD]
// It prints the signals of two parts and of an unknown job, as JSON.
const ua = require("node-opcua-client");
const { OPCUACertificateManager } = require("node-opcua-certificate-manager");
const [address, folder, userName, password] = process.argv.slice(2);
const NAMES = ["Ready", "Busy", "ResultValid", "OK", "NOK", "Error", "LoadedJob", "ResultCount"];

async function handshake(session) {
  const node = (name) => ({ nodeId: `ns=2;s=${name}`, attributeId: ua.AttributeIds.Value });
  const write = (name, dataType, value) => session.write({ ...node(name), value: { value: { dataType, value } } });
  const read = async () =>
    Object.fromEntries((await session.read(NAMES.map(node))).map((one, n) => [NAMES[n], one.value.value]));
  const pulse = async (name) => {
    for (const level of [true, false]) await write(name, "Boolean", level);
  };
  const seen = { forged: (await write("OK", "Boolean", true)).isGood(), parts: [] };
  for (const [job, id] of [[1, "U-1"], [1, "U-2"], [9, "U-3"]]) {
    await write("Job", "UInt16", job);
    await write("PartId", "String", id);
    await pulse("Trigger");
    while (!(await read()).ResultValid);
    seen.parts.push(await read());
    await pulse("ResultAck");
  }
  return { ...seen, last: await read() };
}

ua.OPCUAClient.create({
  endpointMustExist: false,
  connectionStrategy: { maxRetry: 0 },
  securityMode: userName ? "SignAndEncrypt" : "None",
  securityPolicy: userName ? "Basic256Sha256" : "None",
  clientCertificateManager: new OPCUACertificateManager({
    rootFolder: folder,
    automaticallyAcceptUnknownCertificate: true,
  }),
})
  .withSessionAsync(
    { endpointUrl: address, userIdentity: userName ? { type: ua.UserTokenType.UserName, userName, password } : { type: 0 } },
    handshake,
  )
  .catch((error) => ({ refused: error.message }))
  .then((result) => {
    console.log(`\n${JSON.stringify(result)}`);
    process.exit();
  });
