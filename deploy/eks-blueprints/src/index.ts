import * as path from "node:path";

import type { ClusterAddOn, ClusterInfo } from "@aws-quickstart/eks-blueprints";
import { CfnStack, Duration, aws_eks as eks, aws_iam as iam, aws_s3_assets as assets } from "aws-cdk-lib";
import { Construct } from "constructs";

type Manifest = Record<string, unknown>;

export interface JoinerAddOnProps {
  /** An image of Joiner. */
  readonly image: { readonly repository: string; readonly tag?: string; readonly digest?: string };
  /** It is created and deleted with the add-on, unless it is kube-system, the default. */
  readonly namespace?: string;
  /** More values for the chart. */
  readonly values?: Manifest;
  /** NodePools and EC2NodeClasses. A class with neither role nor instanceProfile gets the add-on's node role. */
  readonly manifests?: readonly Manifest[];
}

const NAME = "joiner";
/** CDK's kubectl handler is stopped after 15 minutes. */
const TEARDOWN_MINUTES = 14;

function section(values: Manifest | undefined, name: string): Manifest {
  return (values?.[name] ?? {}) as Manifest;
}

function withRole(manifest: Manifest, role: string): Manifest {
  const spec = section(manifest, "spec");
  const lacksRole = manifest.kind === "EC2NodeClass" && !spec.role && !spec.instanceProfile;
  return lacksRole ? { ...manifest, spec: { ...spec, role } } : manifest;
}

/**
 * CloudFormation deletes in the reverse of its dependencies, so each part depends on those that it needs until its end:
 * pools on the chart, the chart on its service account and on the roles and queue, and the account on its namespace.
 */
export class JoinerAddOn implements ClusterAddOn {
  constructor(private readonly props: JoinerAddOnProps) {}

  deploy({ cluster }: ClusterInfo): Promise<Construct> {
    if (!(cluster instanceof eks.Cluster)) {
      throw new Error("JoinerAddOn needs a cluster that this stack creates with aws-eks; for any other, use the Helm chart");
    }
    const { image, values, manifests = [], namespace = "kube-system" } = this.props;
    const scope = new Construct(cluster.stack, "Joiner");
    const asset = (file: string): assets.Asset =>
      new assets.Asset(scope, `Asset-${path.basename(file)}`, { path: path.join(__dirname, file) });
    const apply = (id: string, manifest: Manifest[]): eks.KubernetesManifest =>
      new eks.KubernetesManifest(scope, id, { cluster, manifest, overwrite: true });

    const aws = new CfnStack(scope, "Aws", {
      templateUrl: asset("cloudformation.yaml").httpUrl,
      parameters: {
        ClusterName: cluster.clusterName,
        Namespace: namespace,
        ServiceAccount: NAME,
        OidcIssuer: cluster.openIdConnectProvider.openIdConnectProviderIssuer,
        CreateAccessEntry: String(cluster.authenticationMode === eks.AuthenticationMode.API),
        AllowReboot: String(String(section(section(values, "settings"), "awsFeatureGates").rebootForRepair) === "true"),
      },
    });
    const output = (name: string): string => aws.getAtt(`Outputs.${name}`).toString();

    const annotations = { "eks.amazonaws.com/role-arn": output("ControllerRoleArn") };
    const account = apply("ServiceAccount", [
      { apiVersion: "v1", kind: "ServiceAccount", metadata: { name: NAME, namespace, annotations } },
    ]);
    const crds = new eks.HelmChart(scope, "Crds", {
      cluster,
      chartAsset: asset("charts/joiner-crd"),
      release: "joiner-crd",
      namespace: "kube-system",
    });
    const chart = new eks.HelmChart(scope, "Chart", {
      cluster,
      chartAsset: asset("charts/joiner"),
      release: NAME,
      namespace,
      createNamespace: false,
      wait: true,
      timeout: Duration.minutes(TEARDOWN_MINUTES),
      values: {
        ...values,
        controller: { ...section(values, "controller"), image },
        settings: { ...section(values, "settings"), clusterName: cluster.clusterName, interruptionQueue: output("QueueName") },
        serviceAccount: { create: false, name: NAME },
        // The hook also removes the pools that were made outside this stack.
        teardown: { enabled: true, timeout: `${TEARDOWN_MINUTES}m` },
      },
    });
    chart.node.addDependency(account, crds, aws, ...this.capacity(cluster));
    if (namespace !== "kube-system") {
      account.node.addDependency(apply("Namespace", [{ apiVersion: "v1", kind: "Namespace", metadata: { name: namespace } }]));
    }
    if (cluster.authenticationMode !== eks.AuthenticationMode.API) {
      cluster.awsAuth.addRoleMapping(iam.Role.fromRoleArn(scope, "NodeRole", output("NodeRoleArn")), {
        username: "system:node:{{EC2PrivateDNSName}}",
        groups: ["system:bootstrappers", "system:nodes"],
      });
      // A kubelet that has lost its access cannot finish a drain.
      chart.node.addDependency(cluster.awsAuth);
    }
    if (manifests.length > 0) {
      apply("Pools", manifests.map((manifest) => withRole(manifest, output("NodeRoleName")))).node.addDependency(chart);
    }
    return Promise.resolve(scope);
  }

  /** What the controller's own pods run on. */
  private capacity(cluster: eks.Cluster): Construct[] {
    return cluster.node.children.filter((child) => child instanceof eks.Nodegroup || child instanceof eks.FargateProfile);
  }
}
