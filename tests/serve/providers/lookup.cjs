// Usage: URL TOKEN FLAG INDIVIDUAL...  Prints each individual's flag as a line of JSON.

const { OFREPProvider } = require("@openfeature/ofrep-provider");
const { OpenFeature } = require("@openfeature/server-sdk");

async function main(baseUrl, token, key, ...individuals) {
  const headers = [["Authorization", `Bearer ${token}`]];
  await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl, headers }));
  const nickname = "Ada 😀".slice(0, 5); // This cuts the emoji in half.
  for (const targetingKey of individuals) {
    const flag = await OpenFeature.getClient().getStringDetails(key, "default", { targetingKey, nickname });
    console.log(JSON.stringify({ value: flag.value, metadata: flag.flagMetadata }));
  }
}

main(...process.argv.slice(2));
