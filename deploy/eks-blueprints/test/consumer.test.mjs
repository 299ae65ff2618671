// Runs in an app of its own, against the packed add-on.
import assert from "node:assert/strict";
import { test } from "node:test";

import blueprints from "@aws-quickstart/eks-blueprints";
import { App, assertions } from "aws-cdk-lib";
import { JoinerAddOn } from "joiner-eks-blueprints";

async function synthesise(namespace) {
  const manifests = [
    { apiVersion: "karpenter.k8s.aws/v1", kind: "EC2NodeClass", metadata: { name: "default" }, spec: {} },
    { apiVersion: "karpenter.sh/v1", kind: "NodePool", metadata: { name: "default" }, spec: {} },
  ];
  const stack = await blueprints.EksBlueprint.builder()
    .account("123456789012")
    .region("us-east-1")
    .version("auto")
    .addOns(new JoinerAddOn({ image: { repository: "example/joiner" }, namespace, manifests }))
    .buildAsync(new App(), "shop");
  const resources = assertions.Template.fromStack(stack).toJSON().Resources;
  const find = (pattern) => Object.keys(resources).find((id) => new RegExp(pattern).test(id));
  const goesBefore = (first, second) =>
    (resources[first].DependsOn ?? []).some((next) => next === second || goesBefore(next, second));
  return { resources, find, goesBefore };
}

test("pools go first, then the chart, the service account and the namespace", async () => {
  const { resources, find, goesBefore } = await synthesise("scaling");
  const order = ["^JoinerPools", "^JoinerChart", "^JoinerServiceAccount", "^JoinerNamespace"].map(find);
  order.slice(1).forEach((later, index) => assert.ok(goesBefore(order[index], later), `${order[index]} before ${later}`));
  for (const lasting of ["^JoinerAws", "^JoinerCrds", "AwsAuthmanifest", "Nodegroup(?!.*Role)"]) {
    assert.ok(goesBefore(order[1], find(lasting)), `${lasting} outlives the chart`);
  }
  assert.match(JSON.stringify(resources[order[1]].Properties.Values), /teardown\\":\{\\"enabled\\":true/);
  assert.match(JSON.stringify(resources[order[0]].Properties.Manifest), /Outputs\.NodeRoleName/);
});

test("kube-system is never deleted", async () => {
  assert.equal((await synthesise(undefined)).find("^JoinerNamespace"), undefined);
});
