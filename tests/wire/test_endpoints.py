"""Every POST that the installed SDKs declare is paid or free on purpose. Providers' URLs meet only a mock transport.

When a newer SDK fails here, find out what its new path costs, and class it in `_formats/providers.py`.
"""

import importlib.util
import re
from pathlib import Path

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.usefixtures("wire")
STAINLESS = r'_post\(\s*(?:path_template\(\s*)?f?"([^"?]+)'
SPEAKEASY = r'method="POST",\s*path="([^"#]+)'
ANTHROPICS = (
    "anthropic/resources",
    STAINLESS,
    "/v1/deployments /v1/deployments/*/run /v1/deployments/*/unpause /v1/dreams /v1/messages /v1/messages/batches "
    "/v1/complete /v1/sessions /v1/sessions/*/events",
)
OPENAIS = (
    "openai/resources",
    STAINLESS,
    "/agents/automations/*/invocations /agents/automations/*/resume /agents/sessions /agents/sessions/*/events "
    "/audio/speech /audio/transcriptions /audio/translations /audio/voices /batches /chat/completions /completions "
    "/containers /decisions /embeddings /evals/*/runs /fine_tuning/alpha/graders/run /fine_tuning/jobs "
    "/fine_tuning/jobs/*/resume /images/edits /images/generations /images/variations /live/sessions "
    "/live/sessions/*/accept /live/sessions/*/fork /realtime/calls /realtime/calls/*/accept /responses "
    "/responses/compact /threads/runs /threads/*/runs /threads/*/runs/*/submit_tool_outputs /vector_stores/*/search "
    "/videos /videos/characters /videos/edits /videos/extensions /videos/*/remix",
)
# By the address: an SDK's source, how that declares a POST, and the paths that are paid. The others are free.
SDKS = {
    "api.openai.com/v1": OPENAIS,
    "mine.openai.azure.com/openai/v1": OPENAIS,
    "bedrock-mantle.eusc-de-east-1.api.amazonwebservices.eu/openai/v1": OPENAIS,
    "api.anthropic.com": ANTHROPICS,
    "aws-external-anthropic.us-east-1.api.aws": ANTHROPICS,
    "bedrock.us-east-1.amazonaws.com/anthropic": ANTHROPICS,
    "mine.services.ai.azure.com/anthropic": ANTHROPICS,
    "claude.googleapis.com/v1alpha/projects/p/locations/l/workspaces/w/invoke": ANTHROPICS,
    "api.groq.com": (
        "groq/resources",
        STAINLESS,
        "/openai/v1/audio/speech /openai/v1/audio/transcriptions /openai/v1/audio/translations /openai/v1/batches "
        "/openai/v1/chat/completions /openai/v1/embeddings",
    ),
    "api.mistral.ai": (
        "mistralai/client",
        SPEAKEASY,
        "/v1/agents/completions /v1/audio/sessions /v1/audio/speech /v1/audio/transcriptions /v1/audio/voices "
        "/v1/batch/jobs /v1/chat/classifications /v1/chat/completions /v1/classifications /v1/conversations "
        "/v1/conversations/* /v1/conversations/*/restart /v1/context/search-indexes/*/search /v1/embeddings "
        "/v1/fim/completions /v1/fine_tuning/jobs /v1/ocr /v1/responses /v1/workflows/*/execute "
        "/v1/workflows/registrations/*/execute /v1/workflows/executions/*/reset /v1/workflows/schedules/*/trigger",
    ),
    "mine.services.ai.azure.com": (
        "mistralai/azure",
        SPEAKEASY,
        "/models/chat/completions /providers/mistral/azure/ocr",
    ),
    "api.cohere.com/": (
        "cohere",
        r'"(v\d/[^"]+)",\s*(?:base_url=.*\s*)?method="POST"',
        "v1/chat v1/classify v1/embed v1/embed-jobs v1/finetuning/finetuned-models v1/generate v1/rerank v1/summarize "
        "v2/audio/transcriptions v2/batches v2/chat v2/embed v2/parse v2/rerank",
    ),
    "generativelanguage.googleapis.com/v1beta": (
        "google/genai/_gaos",
        r'method="POST",\s*path="/\{\w+\}([^"#]+)',
        "/decisions /interactions /triggers/*/executions /voices",
    ),
    "us-central1-aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/google/models/": (
        "google/genai",
        r"path = '(\{model\}:\w+)",
        "*:asyncBatchEmbedContent *:batchEmbedContents *:batchGenerateContent *:embedContent *:generateContent "
        "*:predict *:predictLongRunning *:streamGenerateContent",
    ),
}
# An AWS operation is paid if its verb says that it sets work going, but for these.
AWS_VERBS = (
    "Agentic",
    "Apply",
    "Converse",
    "Eval",
    "Execute",
    "Generate",
    "Invoke",
    "Optimize",
    "Re",
    "Sample",
    "Start",
)
AWS_EXCEPTIONS = """
    CreateAdvancedPromptOptimizationJob CreateEvaluationJob CreateModelCustomizationJob CreateModelInvocationJob
    CreateProvisionedModelThroughput RegisterMarketplaceModelEndpoint ResetTokenVaultKeyMaterial StartHumanLoop
    StartAutomatedReasoningPolicyBuildWorkflow StartPolicyGeneration StartTrustedAccessProgramAccountApplication
    StartTrustedAccessProgramOrganizationApplication StartTrustedAccessProgramProjectApplication""".split()
CLIENT = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json={})))


def is_refused(url, body=None):
    with bus.register_event_listeners([Budget(llm_calls=0, tokens=0)]):
        try:
            CLIENT.post(url, json=body or {"model": "m"})
        except BudgetExceeded:
            return True
    return False


@pytest.mark.parametrize("address", SDKS)
def test_each_post_of_an_sdk_is_classed_on_purpose(address):
    source, declared, paid = SDKS[address]
    package, _, folder = source.partition("/")
    spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")  # importing takes seconds
    roots = (Path(place, folder) for place in spec.submodule_search_locations)
    root = next(filter(Path.is_dir, roots), None) or pytest.skip(f"{source} is not installed")
    files = [file for file in root.rglob("*.py") if not {"types", "models"} & set(file.relative_to(root).parts[:-1])]
    paths = {re.sub(r"\{.*?\}", "*", path) for file in files for path in re.findall(declared, file.read_text("utf-8"))}

    refused = {path for path in paths if is_refused(f"https://{address}{path.replace('*', 'upload-42')}")}
    assert refused == paths & set(paid.split())
    assert refused


@pytest.mark.parametrize(
    "region", ["us-east-1.amazonaws.com", "eusc-de-east-1.amazonaws.eu", "cn-north-1.amazonaws.com.cn"]
)
def test_each_post_of_aws_is_classed_on_purpose(region):
    session, wrong = pytest.importorskip("botocore.session").get_session(), []
    services = [name for name in session.get_available_services() if re.search("bedrock|sagemaker.*runtime", name)]
    for service in map(session.get_service_model, services):
        for operation in map(service.operation_model, service.operation_names):
            path = re.sub(r"\{.*?\}", "cancel", operation.http["requestUri"])
            body = dict.fromkeys(operation.input_shape.required_members if operation.input_shape else (), "x")
            is_paid = operation.name.startswith(AWS_VERBS) != (operation.name in AWS_EXCEPTIONS)
            if operation.http["method"] == "POST":
                is_right = is_refused(f"https://{service.endpoint_prefix}.{region}{path}", body) == is_paid
                wrong += [] if is_right else [operation.name]

    assert wrong == [] and len(services) >= 5


@pytest.mark.parametrize(
    "address",
    [
        "mine.services.ai.azure.com/providers/cohere/v2/rerank",
        "mine.eastus.models.ai.azure.com/v2/rerank",
        "api.cloudflare.com/client/v4/accounts/a/ai/run/@cf/meta/llama-3-8b",
        "mine.cloud.databricks.com/serving-endpoints/files/invocations",
        "us-central1-aiplatform.googleapis.com/v1/projects/p/locations/l/endpoints/1:predict",
        "1.us-central1-2.prediction.vertexai.goog/v1/projects/p/locations/l/endpoints/1:rawPredict",
        "us-central1-aiplatform.googleapis.com/v1/projects/files/locations/l/batchPredictionJobs",
        "generativelanguage.googleapis.com/v1beta/cachedContents",
        "runtime-fips.sagemaker.us-east-1.amazonaws.com/endpoints/e/invocations",
        "bedrock-runtime-fips.us-gov-west-1.amazonaws.com/async-invoke",
    ],
)
def test_paid_requests_on_other_clouds(address):
    assert is_refused(f"https://{address}")


@pytest.mark.parametrize(
    "address",
    [
        "api.cloudflare.com/client/v4/zones/z/purge_cache",
        "mine.cloud.databricks.com/api/2.0/serving-endpoints",
        "us-central1-aiplatform.googleapis.com/v1/projects/p/locations/l/endpoints/1:undeployModel",
        "us-central1-aiplatform.googleapis.com/v1/projects/p/locations/l/batchPredictionJobs/1:cancel",
        "generativelanguage.googleapis.com/upload/v1beta/files",
        "api.sagemaker.us-east-1.amazonaws.com/",
        "bedrock-data-automation-runtime.s3.us-east-1.amazonaws.com/",
    ],
)
def test_free_requests_on_other_clouds(address):
    assert not is_refused(f"https://{address}")


@pytest.mark.parametrize(
    ("url", "stop"),
    [
        ("https://api.anthropic.com/v1/sessions/s/events?beta=true", "user.interrupt"),
        ("https://api.openai.com/v1/agents/sessions/s/events", "agent.session.input.cancel"),
    ],
)
def test_a_spent_budget_lets_a_session_be_interrupted_but_not_continued(url, stop):
    assert not is_refused(url, {"events": [{"type": stop}]})
    assert is_refused(url, {"events": [{"type": stop}, {"type": "user.message"}]})
