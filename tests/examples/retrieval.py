from tests.support.text_models import save_text_model


def prepare(request):
    save_text_model("bert")
