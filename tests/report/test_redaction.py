import pytest

from rankrun.utils.redaction import redact_command, redact_text

SECRET = "Zq7" + "x4Kp" * 10


@pytest.mark.parametrize(
    "template",
    [
        "export HF_TOKEN=@@",
        "AWS_SECRET_ACCESS_KEY = @@",
        "MYSQL_PWD=@@ DB_PASS=@@",
        "Namespace(lr=0.1, hub_token='@@')",
        "{'password': 'two words @@', 'user': 'bob'}",
        '{\\"api_key\\": \\"@@\\"}',
        'os.environ["WANDB_API_KEY"] = "@@"',
        'password: str = "@@"',
        "  wandb_key: @@",
        "X-Api-Key: @@ was refused",
        "train.py --hf-token @@ --lr 1",
        "train.py --password '@@'",
        "['python', '--api_key', '@@']",
        "postgres://bob:p@ss/@@@db:5432/runs",
        "redis://:@@@cache",
        "https://@@@github.com/org/repo.git",
        "https://bucket/x?X-Amz-Signature=@@&y=1",
        "https://oapi.dingtalk.com/robot/send?access_token=@@",
        "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=@@",
        "https://open.feishu.cn/open-apis/bot/v2/hook/@@",
        "AccountName=a;AccountKey=@@==;",
        "Authorization: Bearer @@",
        "{'Authorization': 'token @@'}",
        "Cookie: session=@@; theme=dark",
        "+ wandb login --relogin @@",
        "docker login -u bob -p @@",
        "sshpass -p @@ ssh node1",
        "curl -s -u bob:@@ https://host",
        "-----BEGIN RSA PRIVATE KEY-----\n@@\n@@\n-----END RSA PRIVATE KEY-----",
        "bad key hf_@@, ghp_@@, sk-ant-@@, LTAI@@, eyJ@@.eyJ@@.@@",
    ],
)
def test_secret_is_redacted_and_line_count_is_preserved(template):
    redacted = redact_text(template.replace("@@", SECRET))
    assert "x4Kp" not in redacted
    assert redacted.count("\n") == template.count("\n")
    assert redact_text(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "token = tokenizer.decode(ids[0])",
        "login(token=args.hf_token)",
        "eos_token='</s>', pad_token=None, max_tokens=512, max_token=512",
        "TOKENIZERS_PARALLELISM=false",
        "SyntaxError: invalid token: expected a name",
        "usage: train.py [--token TOKEN] [--tokenizer gpt2]",
        "forward_pass=12.5ms backward_pass: 0.123456",
        "tcp://node0:29500/run@2",
        "git@github.com:org/repo.git",
        "Basic configuration is missing; run wandb login first",
        "KeyError: 'state_dict' sort_key=name",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert redact_text(text) == text


def test_command_redaction_replaces_whole_arguments():
    argv = [
        "--password",
        "a b;c",
        "--hf_token=x y&z",
        "+db.secret=(1)",
        "--eos-token",
        "</s>",
        "--use-auth",
        "--lr",
        "1",
    ]
    expected = [
        "--password",
        "***",
        "--hf_token=***",
        "+db.secret=***",
        "--eos-token",
        "</s>",
        "--use-auth",
        "--lr",
        "1",
    ]
    assert list(redact_command(argv)) == expected
